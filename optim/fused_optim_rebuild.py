"""Compiles fused_optim's glue for the installed torch. It needs g++, but no nvcc and no network.

The kernels are in a library that knows no torch. Only the glue, `fused_optim._C`, is tied to a
torch release and a Python version. This module stands beside the package, so that it runs when the
package cannot be imported, and it uses only the standard library, so that the build can share it.
"""

import argparse
import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent / "fused_optim"
LIBRARY = Path("lib/libfused_optim.so")  # within the package


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Torch:
    """An installed torch, known without importing it."""

    root: Path
    version: str
    commit: str
    cuda: str | None

    @classmethod
    def at(cls, root: Path) -> "Torch":
        about = runpy.run_path(str(root / "version.py"))
        return cls(root, about["__version__"], about["git_version"], about["cuda"])

    @property
    def glue(self) -> Path:
        """Its glue's place within the package. PyTorch's own builds of one version share it."""
        official = re.fullmatch(r"(.*)\+(cpu|xpu|cu\d+|rocm[\d.]+)", self.version)
        name = official[1] if official else f"{self.version}-{self.commit[:8]}"
        return Path("glue", f"torch-{name}", f"_C{EXTENSION_SUFFIXES[0]}")


def job_count() -> int:
    return int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))


def common_flags() -> list[str]:
    """For the library and the glue alike."""
    flags = ["-fvisibility=hidden", *shlex.split(os.environ.get("CFLAGS", ""))]
    if platform.machine() == "x86_64":
        flags.append("-mstringop-strategy=libcall")  # `rep stos` is slow on table-sized structs
    return flags


def cxx() -> list[str]:
    return [*shlex.split(os.environ.get("CXX", "g++")), *common_flags()]


def glue_sources(root: Path) -> list[Path]:
    """`root` is the package or the checkout: each has csrc/torch and include."""
    return sorted((root / "csrc/torch").glob("*.cpp"))


def compile_command(torch: Torch, root: Path, source: Path) -> list[str]:
    headers = [
        torch.root / "include",
        torch.root / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    flags = [
        "-std=c++20",
        "-O2",
        "-DNDEBUG",
        "-fPIC",
        f"-I{root / 'include'}",
        f"-I{root / 'csrc'}",
    ]
    # at::parallel_for is inline. The OpenMP runtime is not linked: torch's own must serve.
    threads = ["-fopenmp"] if source.name == "services.cpp" else []
    return [*cxx(), *flags, *(f"-isystem{header}" for header in headers), *threads]


def link_flags(torch: Torch) -> list[str]:
    """None of these libraries differs in its interface between torch's CPU and GPU builds."""
    libraries = [f"-L{torch.root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl"]
    return ["-shared", *libraries, f"-Wl,-rpath,$ORIGIN/../../{LIBRARY.parent}"]


def _rebuilt_places(torch: Torch) -> list[Path]:
    """In the environment, or else in the user's cache. No installer cleans either, so they are
    named for the sources: another version of fused_optim must not load what this one left."""
    digest = hashlib.sha256()
    for source in sorted([*PACKAGE.glob("csrc/torch/*"), *PACKAGE.glob("include/*/*")]):
        digest.update(source.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    caches = [PACKAGE.parent / ".fused_optim_cache", home / "fused_optim"]
    return [cache / digest.hexdigest()[:16] / torch.glue for cache in caches]


def find_glue(torch: Torch) -> Path | None:
    places = [*_rebuilt_places(torch), PACKAGE / torch.glue]
    return next((place for place in places if os.access(place, os.R_OK)), None)


def _check_tools() -> None:
    if not (PACKAGE / LIBRARY).exists():
        raise BuildError(f"there is no {PACKAGE / LIBRARY} to link with. Install the package first")
    if not shutil.which(compiler := cxx()[0]):
        raise BuildError(f"there is no {compiler}. Install it, or name a C++20 compiler in CXX")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError(
            "Python's headers are missing. Install them (python3-dev or python3-devel)"
        )


def _writable_place(torch: Torch) -> Path:
    for place in (places := _rebuilt_places(torch)):
        nearest = next(folder for folder in place.parents if os.path.exists(folder))
        if os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir():
            place.parent.mkdir(parents=True, exist_ok=True)
            return place
    raise BuildError(
        f"neither {places[0].parents[3]} nor {places[1].parents[3]} can be written. "
        "Set XDG_CACHE_HOME to a folder that can"
    )


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(f"this failed:\n{shlex.join(command)}\n{result.stderr[:4000]}")


def _compile(torch: Torch, target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        objects = {source: f"{folder}/{source.stem}.o" for source in glue_sources(PACKAGE)}
        commands = [
            [*compile_command(torch, PACKAGE, source), "-c", str(source), "-o", output]
            for source, output in objects.items()
        ]
        with ThreadPoolExecutor(job_count()) as pool:
            list(pool.map(_run, commands))
        linked = f"{folder}/{target.name}"
        _run([*cxx(), *objects.values(), str(PACKAGE / LIBRARY), *link_flags(torch), "-o", linked])
        os.replace(linked, target)  # whole or not at all, and a loaded one is left intact


def rebuild(torch: Torch, unless_built: bool = False) -> Path:
    """Of processes that ask at once, as the ranks of a job do, one compiles and the rest wait."""
    _check_tools()
    target = _writable_place(torch)
    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (unless_built and target.exists()):
            print(
                f"fused_optim: compiling its glue for torch {torch.version}, once", file=sys.stderr
            )
            _compile(torch, target)
    return target


def main() -> None:
    argparse.ArgumentParser("python -m fused_optim_rebuild", description=__doc__).parse_args()
    if not ((spec := importlib.util.find_spec("torch")) and spec.origin):
        sys.exit("fused_optim: install torch first.")
    try:
        print(rebuild(Torch.at(Path(spec.origin).parent)))
    except BuildError as error:
        sys.exit(f"fused_optim cannot compile its glue: {error}")


if __name__ == "__main__":
    main()
