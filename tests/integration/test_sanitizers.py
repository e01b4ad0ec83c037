"""The suite again, with the native code under ASan and UBSan."""

import os
import shutil
import subprocess
import sys

import pytest

from fused_optim._native import ISA
from native_programs import SANITIZE, cuda_on_host
from tools.native_build import ROOT


def run_sanitized(*arguments, **environment):
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    environment |= {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", *arguments]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]


def test_cuda_on_host():
    cuda_on_host(sanitized=True)
    run_sanitized("--backend=cuda-on-host", "--sanitized")


@pytest.mark.slow
def test_cpu_kernels_and_glue():
    place = ROOT / "build" / "tests" / "sanitized"
    script = (
        f"import pathlib, tools.native_build as b; b.build_extension(pathlib.Path({str(place)!r}))"
    )
    flags = {"CFLAGS": " ".join([*SANITIZE, "-fno-sanitize=vptr"]), "CUDA_HOME": os.devnull}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | flags, check=True)
    package = shutil.copytree(
        ROOT / "optim/fused_optim",
        place / "site/fused_optim",
        ignore=shutil.ignore_patterns("*.so"),
        dirs_exist_ok=True,
    )
    shutil.copy(place / "_C.so", package)
    run_sanitized(f"--backend={ISA}", PYTHONPATH=str(package.parent))
    run_sanitized(
        "tests/engine/test_ops.py",
        "tests/engine/test_bad_input.py",
        "-k",
        "not cuda",
        PYTHONPATH=str(package.parent),
    )
