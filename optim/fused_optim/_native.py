"""Loads the kernels' library and the glue for this torch, and picks the instruction set."""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fused_optim_rebuild import LIBRARY, PACKAGE, BuildError, Torch, find_glue, rebuild


def reinstall_command() -> str:
    """Builds the kernels anew. It leaves torch alone, and passes over any wheel that was kept."""
    command = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]
    source = ["PATH_OR_GIT_URL_OF_THE_SOURCE"]  # a wheel does not say where it was built from
    for installed in importlib.metadata.distributions(
        name="fused_optim", path=[str(PACKAGE.parent)]
    ):
        if (installed.read_text("INSTALLER") or "").strip() == "uv":  # whose venvs have no pip
            command = ["uv", "pip", "install", "-p", sys.executable, "--reinstall", "--no-cache"]
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            source = [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
        elif origin and not origin["url"].endswith(".whl"):
            source = [origin["url"]]
    if (PACKAGE.parents[1] / "tools/native_build.py").exists():
        source = ["--editable", str(PACKAGE.parents[1])]
    return shlex.join([*command, "--no-deps", *source])


def _glue() -> Path:
    """Glue for another torch might crash as it loads, so the choice is made by name."""
    installed = Torch.at(Path(torch.__file__).parent)
    try:
        return find_glue(installed) or rebuild(installed, unless_built=True)
    except BuildError as error:
        served = sorted(glue.parent.name for glue in PACKAGE.glob(f"glue/*/{installed.glue.name}"))
        raise ImportError(
            f"fused_optim has no glue for torch {installed.version} (it came with "
            f"{', '.join(served) or 'none'}), and cannot compile it: {error}\n"
            f"Then run:\n    {shlex.quote(sys.executable)} -m fused_optim_rebuild"
        ) from None


def _load() -> object:
    if not (PACKAGE / LIBRARY).exists():
        raise ImportError(
            f"fused_optim's kernels have not been built. Run:\n    {reinstall_command()}"
        )
    ctypes.CDLL(str(PACKAGE / LIBRARY))  # rebuilt glue lies elsewhere, and knows only its name
    spec = importlib.util.spec_from_file_location("fused_optim._C", _glue())
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = sys.modules["fused_optim"].__dict__["_C"] = module
    return module


if TYPE_CHECKING:
    from fused_optim import _C
else:
    _C = _load()

ISA = os.environ.get("FUSED_OPTIM_ISA") or _C.supported_isas()[0]
_C.select_isa(ISA)

__all__ = ["ISA", "LIBRARY", "PACKAGE", "_C", "reinstall_command"]
