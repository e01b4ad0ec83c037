"""Builds the package's native parts: one library, and the glue for each torch that it is for."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fused_optim_rebuild as glue
from fused_optim_rebuild import LIBRARY, Torch
from tools import cuda_toolkit
from tools.cuda_toolkit import NoToolkit, Toolkit, Version
from tools.native_build import BUILD, ROOT, TORCHES_VARIABLE, WARNINGS, Build, library


def find_torches() -> list[Torch]:
    """The torch that this Python imports, or else the one that pip's build isolation hides.

    There is none to see under uv, which builds in an environment apart, and may reuse the result
    for any torch. The glue is then left to the first import.
    """
    if folders := os.environ.get(TORCHES_VARIABLE):
        return [Torch.at(Path(folder)) for folder in folders.split(os.pathsep)]
    probe = "import importlib.util as u; print(getattr(u.find_spec('torch'), 'origin', '') or '')"
    # pip isolates a build through PYTHONPATH and PYTHONNOUSERSITE, which -E ignores.
    for flags in (["-P"], ["-P", "-E"]):
        printed = subprocess.check_output([sys.executable, *flags, "-c", probe], text=True)
        if origin := printed.splitlines()[-1]:
            return [Torch.at(Path(origin).parent)]
    return []


def cuda_version(torches: list[Torch]) -> Version | None:
    """The oldest that any was built for. A torch that cannot be seen is taken for PyPI's."""
    if not torches:
        return cuda_toolkit.OLDEST_ON_PYPI
    return min((cuda_toolkit.parse_version(t.cuda) for t in torches if t.cuda), default=None)


def choose_toolkit(torches: list[Torch]) -> Toolkit | NoToolkit:
    if (version := cuda_version(torches)) is None:
        return NoToolkit(f"torch was {torches[0].version}, not a CUDA build")
    try:
        return cuda_toolkit.find_toolkit(version)
    except NoToolkit as reason:
        return reason


def _glue(build: Build, torch: Torch, kernels: Path) -> Path:
    # Ninja does not follow system headers, so each torch has objects of its own.
    name = torch.glue.parent.name
    objects = [
        build.compile(
            [*glue.compile_command(torch, ROOT, source), *WARNINGS],
            str(source.relative_to(ROOT)),
            f".{name}",
        )
        for source in glue.glue_sources(ROOT)
    ]
    return build.link(glue.cxx(), f"{name}.so", [*objects, kernels.name], *glue.link_flags(torch))


def build_into(package: Path, folder: Path = BUILD) -> list[Path]:
    """Compiles in `folder`, and gives the files that it has put in `package`."""
    torches = find_torches()
    toolkit = choose_toolkit(torches)
    if (
        isinstance(toolkit, NoToolkit)
        and cuda_version(torches)
        and not cuda_toolkit.is_turned_off()
    ):
        if TORCHES_VARIABLE in os.environ:
            raise SystemExit(f"A wheel for other machines would lack CUDA kernels, as {toolkit}.")
        print(f"fused_optim is built without CUDA, as {toolkit}.", file=sys.stderr)
    build = Build(folder, c_flags=glue.common_flags())
    kernels = library(build, glue.cxx(), toolkit)
    built = {LIBRARY: kernels} | {torch.glue: _glue(build, torch, kernels) for torch in torches}
    build.run()
    # Glue from an earlier build may not fit the new library.
    for stale in [*package.glob("glue/*"), *package.glob(str(LIBRARY.parent))]:
        shutil.rmtree(stale)
    for place, file in built.items():
        (package / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, package / place)
    return [package / place for place in built]
