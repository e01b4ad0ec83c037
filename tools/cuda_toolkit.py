"""Chooses the CUDA compiler and the architectures to compile for."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, int]

OLDEST = (12, 1)  # before it, a kernel's arguments were limited to 4 kB
OLDEST_ON_PYPI = (13, 0)  # for CUDA 12, PyPI has ptxas and no nvcc
OLDEST_ARCHITECTURE = (7, 0)  # likewise limited before Volta
# Jetson and the like: they run no other architecture's machine code, and only on aarch64.
TEGRAS = {(7, 2), (8, 7), (10, 1), (11, 0)}


class NoToolkit(Exception):
    """Its text completes "it was built without CUDA, as ..."."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    folder: Path
    version: Version


def parse_version(text: str) -> Version:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)


def version_text(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def is_turned_off() -> bool:
    return os.environ.get("CUDA_HOME") == os.devnull


def pypi_requirements(torch_cuda: Version) -> list[str]:
    if torch_cuda < OLDEST_ON_PYPI:
        return []
    return [f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={version_text(torch_cuda)}.*"]


def _candidates() -> list[str]:
    """The one in CUDA_HOME if it is set, else those on PATH and in /usr/local; then PyPI's."""
    home = os.environ.get("CUDA_HOME")
    names = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        names += [str(file.locate()) for file in package.files or () if file.name == "nvcc"]
    return list(dict.fromkeys(filter(None, map(shutil.which, names))))


def _examine(nvcc: str, torch_cuda: Version) -> Toolkit:
    def ask(*arguments: str) -> str:
        result = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
        if result.returncode:
            lines = result.stderr.splitlines() or [f"status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise NoToolkit(f"{nvcc} does not work ({cause.strip()[-200:]})")
        return result.stdout + result.stderr

    version = parse_version(re.findall(r"release (\d+\.\d+)", ask("--version"))[0])
    found = f"{nvcc} is CUDA {version_text(version)}"
    if version < OLDEST:
        raise NoToolkit(f"{found}, and the kernels need {version_text(OLDEST)}")
    if version[0] > torch_cuda[0]:  # a driver that runs torch need not run what this builds
        raise NoToolkit(f"{found}, which is newer than torch's CUDA {torch_cuda[0]}")
    # This fails if nvcc refuses the host's compiler, or if a part of the toolkit is missing.
    preprocess = ["-std=c++17", "-E", "-x", "cu", os.devnull, "-o", os.devnull]
    ask("-include", "cub/version.cuh", *preprocess)
    # The command may be a wrapper that lives elsewhere.
    folder = re.findall(r"#\$ TOP=(.*)", ask("--dryrun", *preprocess))[0]
    return Toolkit(nvcc, Path(folder.strip()).resolve(), version)


def find_toolkit(torch_cuda: Version) -> Toolkit:
    """The first that can work with a torch that was built for that version of CUDA."""
    if is_turned_off():
        raise NoToolkit(f"CUDA_HOME was {os.devnull}")
    reasons = []
    for nvcc in _candidates():
        try:
            return _examine(nvcc, torch_cuda)
        except NoToolkit as reason:
            reasons.append(str(reason))
    wanted = f"install a CUDA {torch_cuda[0]} toolkit and set CUDA_HOME"
    raise NoToolkit(f"{'; '.join(reasons) or 'no nvcc was found'} ({wanted})")


def covering(known: Iterable[Version], machine: str = platform.machine()) -> list[str]:
    """The fewest of the `known` architectures whose code runs on all of them, and on later ones.

    Machine code runs on later minor versions of its major one, and PTX on anything later.
    """
    usable = sorted(each for each in known if each >= OLDEST_ARCHITECTURE)
    firsts = {each[0]: each for each in reversed(usable) if each not in TEGRAS}
    tegras = TEGRAS.intersection(usable) if machine == "aarch64" else set()
    # Every toolkit that is accepted knows 9.0.
    return [version_text(a) + "+PTX" * (a == (9, 0)) for a in sorted({*firsts.values(), *tegras})]


def architectures(toolkit: Toolkit) -> list[str]:
    """TORCH_CUDA_ARCH_LIST, or else enough for every GPU that the toolkit knows."""
    if chosen := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        for name in chosen:
            if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name):
                raise SystemExit(
                    f"TORCH_CUDA_ARCH_LIST takes versions like 8.0 or 9.0+PTX, not {name!r}"
                )
        # Such lists are often set for torch itself, which runs on older GPUs than these kernels.
        if kept := [a for a in chosen if int(a.split(".")[0]) >= OLDEST_ARCHITECTURE[0]]:
            return kept
        raise SystemExit(
            f"The kernels need architecture {version_text(OLDEST_ARCHITECTURE)} or later, but "
            f"TORCH_CUDA_ARCH_LIST names none. CUDA_HOME={os.devnull} builds without them."
        )
    listed = subprocess.check_output([toolkit.nvcc, "--list-gpu-code"], text=True)
    return covering(divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", listed))
