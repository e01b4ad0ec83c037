"""Builds one manylinux wheel for the running Python, with the glue for each supported torch."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tools.native_build import ROOT, TORCHES_VARIABLE

RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0")
TORCHES = ROOT / "build" / "torch" / str(sys.implementation.cache_tag)
# torch has loaded these by the time that the glue needs them.
TORCH_LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")


def run_module(*arguments: str | Path, **variables: str) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for patchelf
    environment = os.environ | variables | {"PATH": path}
    subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, check=True)


def fetch_torch(release: str) -> Path:
    """For its headers and libraries. It is never imported, so its dependencies are left out."""
    if not (folder := TORCHES / release).exists():
        partial = TORCHES / f"{release}.partial"
        options = ["--no-deps", "--no-cache", "--python", sys.executable, f"--target={partial}"]
        run_module("uv", "pip", "install", *options, f"torch=={release}")
        partial.rename(folder)
    return folder / "torch"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", default=RELEASES, help="of torch; all by default")
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    args = parser.parse_args()
    torches = os.pathsep.join(str(fetch_torch(release)) for release in args.releases)
    for staged in ROOT.glob("build/lib.*"):  # setuptools would ship files since deleted
        shutil.rmtree(staged)
    with tempfile.TemporaryDirectory() as folder:
        run_module("build", "--wheel", "--outdir", folder, **{TORCHES_VARIABLE: torches})
        (wheel,) = Path(folder).iterdir()
        excluded = [f"--exclude={name}" for name in TORCH_LIBRARIES]
        run_module("auditwheel", "repair", *excluded, "--wheel-dir", args.out.resolve(), wheel)


if __name__ == "__main__":
    main()
