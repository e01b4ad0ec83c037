"""Loads the native extension, which registers the ops, and picks the instruction set."""

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import sys
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent


def _source() -> list[str]:
    """What this copy was installed from, as arguments to pip."""
    if (PACKAGE.parents[1] / "tools/native_build.py").exists():
        return ["--editable", str(PACKAGE.parents[1])]
    for installed in importlib.metadata.distributions(name="fused_optim"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
        if origin and not origin["url"].endswith(".whl"):
            return [origin["url"]]
    return ["PATH_OR_GIT_URL_OF_THE_SOURCE"]  # a wheel does not say where it was built from


def rebuild_command() -> str:
    """Leaves torch alone, and passes over any wheel that pip kept from an earlier build."""
    options = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    return shlex.join([sys.executable, "-m", "pip", "install", *options, *_source()])


def _check_build() -> None:
    """Under another torch the extension may crash as it loads, so read its soname from the file."""
    spec = importlib.util.find_spec("fused_optim._C")
    binary = Path(spec.origin).read_bytes() if spec and spec.origin else b""
    if not (soname := re.search(rb"fused_optim-for-torch-([^\0]+)", binary)):
        problem = "fused_optim's native extension has not been built for this Python and torch"
    elif (built := soname[1].decode()) != str(torch.__version__):
        problem = f"fused_optim was built for torch {built}, but this is torch {torch.__version__}"
    else:
        return
    raise ImportError(f"{problem}. Rebuild it with:\n    {rebuild_command()}")


_check_build()

from fused_optim import _C  # noqa: E402

ISA = os.environ.get("FUSED_OPTIM_ISA") or _C.supported_isas()[0]
_C.select_isa(ISA)

__all__ = ["ISA", "PACKAGE", "_C", "rebuild_command"]
