"""setuptools' build backend, except that it looks at the environment to learn what it needs.

torch is never among the build requirements: an isolated build would fetch the newest release, and
no default index has 2.13.0+cpu, or a nightly. NVIDIA's compiler is, where the machine lacks one.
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

from tools import cuda_toolkit
from tools.native_build import ROOT
from tools.package_build import choose_toolkit, cuda_version, find_torches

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
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (needed,) = (each for each in map(Requirement, dependencies) if each.name == "torch")
    for torch in (torches := find_torches()):
        if not needed.specifier.contains(torch.version, prereleases=True):
            # To go on would let the installer replace it.
            raise SystemExit(
                f"fused_optim needs {needed}, but this environment has torch {torch.version}. "
                "Upgrade torch first."
            )
    if (version := cuda_version(torches)) is None or cuda_toolkit.is_turned_off():
        return []
    if isinstance(choose_toolkit(torches), cuda_toolkit.Toolkit):
        return []
    return cuda_toolkit.pypi_requirements(version)


get_requires_for_build_editable = get_requires_for_build_wheel
