"""Hands the native extension to tools/native_build.py. The rest is in pyproject.toml."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from tools.native_build import ROOT, build_extension


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # Not in build_temp, which pip throws away: rebuilds are incremental.
        library = build_extension(ROOT / "build" / str(sys.implementation.cache_tag))
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)


setup(ext_modules=[Extension("fused_optim._C", sources=[])], cmdclass={"build_ext": BuildWithNinja})
