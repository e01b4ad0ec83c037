"""Runs clang-tidy on the native code as the build compiles it, skipping what has not changed."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.native_build import BUILD, C_FLAGS, LAYOUTS, ROOT

TIDY = Path(sysconfig.get_path("scripts")) / "clang-tidy"
# These compile no line that the other layouts do not.
PLAIN_LAYOUTS = {f"-DFO_LAYOUT={name}" for name in LAYOUTS if name not in ("mixed", "f64")}


def commands() -> list[tuple[str, list[str]]]:
    """Sources and their flags. The CUDA thread code is checked through its twin on the host."""
    found = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        command = entry["arguments"][: entry["arguments"].index("-MMD")]
        flags = list(itertools.dropwhile(lambda word: not word.startswith("-"), command))
        if not entry["file"].endswith(".cu") and PLAIN_LAYOUTS.isdisjoint(flags):
            known = [
                flag
                for flag in flags
                if not flag.startswith(("-mstringop", "-mtune-ctrl", "-fopenmp"))
            ]
            found.append((entry["file"], known))
    return found + [
        (str(source), [*C_FLAGS, "-DFO_LAYOUT=mixed"])
        for source in sorted(ROOT.glob("tests/native/*.c"))
    ]


def fingerprint(source: str, flags: list[str]) -> str:
    """Of all that a verdict depends on: of the headers, only those that this source reads."""
    # Comments may silence a check, and macros are checked too.
    text = subprocess.check_output(["gcc", *flags, "-E", "-C", "-dD", source])
    rest = [flags, TIDY.stat().st_mtime, (ROOT / ".clang-tidy").read_text()]
    return hashlib.sha256(text + repr(rest).encode()).hexdigest()


def check(source: str, flags: list[str]) -> bool:
    passed = BUILD / "tidy" / fingerprint(source, flags)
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


def main() -> int:
    """Arguments, if any, name the sources to check."""
    named = {str(Path(name).resolve()) for name in sys.argv[1:]}
    chosen = [command for command in commands() if not named or command[0] in named]
    if unknown := named - {source for source, _ in chosen}:
        sys.exit(f"{min(unknown)} is not among the sources that are checked")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return not all(list(pool.map(lambda command: check(*command), chosen)))


if __name__ == "__main__":
    sys.exit(main())
