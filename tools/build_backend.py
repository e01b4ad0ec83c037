"""setuptools' build backend, except that it compiles against the torch that is already installed.

Were torch among the build requirements, an isolated build would fetch the newest release. Asking
for the installed version would not do either: no default index has 2.13.0+cpu, or a nightly.
"""

import tomllib

from packaging.requirements import Requirement
from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from tools.native_build import ROOT, find_torch

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    """torch, only if there is none: the installer then picks the same release to run with."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (needed,) = (each for each in map(Requirement, dependencies) if each.name == "torch")
    if (torch := find_torch()) is None:
        return [str(needed)]
    if not needed.specifier.contains(torch.version, prereleases=True):
        # To go on would let the installer replace it.
        raise SystemExit(
            f"fused_optim needs {needed}, but this environment has torch {torch.version}. "
            "Upgrade torch first."
        )
    return []


get_requires_for_build_editable = get_requires_for_build_wheel
