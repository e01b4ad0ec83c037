"""Runs clang-tidy on the native code as the build compiles it, skipping what has not changed."""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.native_build import C_FLAGS, LAYOUTS, ROOT

BUILD = ROOT / "build" / str(sys.implementation.cache_tag)
TIDY = Path(sysconfig.get_path("scripts")) / "clang-tidy"
# These compile no line that the other layouts do not.
PLAIN_LAYOUTS = {f"-DFO_LAYOUT={name}" for name in LAYOUTS if name not in ("mixed", "f64")}


def commands() -> list[tuple[str, list[str]]]:
    """Sources and their flags. The CUDA thread code is checked through its twin on the host."""
    found = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        flags = entry["arguments"][1 : entry["arguments"].index("-MMD")]
        if not entry["file"].endswith(".cu") and PLAIN_LAYOUTS.isdisjoint(flags):
            found.append(
                (
                    entry["file"],
                    [flag for flag in flags if not flag.startswith(("-mstringop", "-fopenmp"))],
                )
            )
    return found + [
        (str(source), [*C_FLAGS, "-DFO_LAYOUT=mixed"])
        for source in sorted(ROOT.glob("tests/native/*.c"))
    ]


def check(source: str, flags: list[str]) -> bool:
    inputs = [ROOT / ".clang-tidy", Path(source), *sorted(ROOT.glob("[cit]*/**/*.h"))]
    digest = hashlib.sha256(
        repr([flags, TIDY.stat().st_mtime, *(path.read_text() for path in inputs)]).encode()
    )
    passed = BUILD / "tidy" / digest.hexdigest()
    if not passed.exists():
        result = subprocess.run(
            [TIDY, "--quiet", source, "--", *flags], capture_output=True, text=True
        )
        if result.returncode:
            print(result.stdout + result.stderr)
            return False
        passed.parent.mkdir(exist_ok=True)
        passed.touch()
    return True


if __name__ == "__main__":
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all(list(pool.map(lambda command: check(*command), commands()))))
