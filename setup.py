"""Hands the native code to tools/package_build.py. The rest is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path[:0] = [str(ROOT), str(ROOT / "optim")]
from tools.package_build import build_into  # noqa: E402


class BuildWithNinja(build_ext):
    built: tuple[Path, ...] = ()

    def run(self) -> None:
        packages = ROOT / "optim" if self.inplace else Path(self.build_lib)
        self.built = tuple(build_into(packages / "fused_optim"))

    def get_outputs(self) -> list[str]:
        return list(self.get_output_mapping() or map(str, self.built))

    def get_output_mapping(self) -> dict[str, str]:
        """For an editable install: where a wheel would have each file that was built in place."""
        in_place = self.built if self.inplace else ()
        return {f"{self.build_lib}/{f.relative_to(ROOT / 'optim')}": str(f) for f in in_place}


setup(ext_modules=[Extension("fused_optim._C", sources=[])], cmdclass={"build_ext": BuildWithNinja})
