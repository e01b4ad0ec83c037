"""The suite again, with the native code under ASan and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fused_optim._native import _C, ISA
from native_programs import SANITIZE, cuda_on_host
from tools.native_build import ROOT

OF_THE_GLUE = [
    f"tests/engine/test_{name}.py"
    for name in ("hard_use", "step_in_backward", "mid_run", "ops", "bad_input")
]
OF_BACK_ENDS = " or ".join([*_C.supported_isas(), "cuda"])
# pytest, and then a list of the files that its process had loaded.
PYTEST = """
import pathlib, sys, pytest
status = pytest.main(sys.argv[2:])
pathlib.Path(sys.argv[1]).write_text(pathlib.Path("/proc/self/maps").read_text())
sys.exit(status)
"""
BUILD_INTO = """
import pathlib, sys, tools.package_build
tools.package_build.build_into(*map(pathlib.Path, sys.argv[1:]))
"""


def run_sanitized(libraries, scratch, *arguments, **environment):
    """Passes only if the tests do, with `libraries` instrumented and loaded."""
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    preload = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    maps = scratch / "maps"
    result = subprocess.run(
        [sys.executable, "-c", PYTEST, maps, "-qxs", "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env=os.environ | preload | {"OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    loaded = {Path(line.split(maxsplit=5)[-1]) for line in maps.read_text().splitlines()}
    for library in libraries:
        assert library.resolve() in loaded
        calls = subprocess.check_output(["nm", "-D", "--undefined-only", library], text=True)
        assert "__asan_report_" in calls
        assert "__ubsan_handle_" in calls


def test_cuda_on_host(tmp_path):
    backend = cuda_on_host(sanitized=True)
    run_sanitized([backend], tmp_path, "--backend=cuda-on-host", "--sanitized")


@pytest.fixture(scope="module")
def sanitized_package():
    """A copy of the package, and the library and the glue in it."""
    place = ROOT / "build" / "tests" / "sanitized"
    shutil.rmtree(site := place / "site", ignore_errors=True)
    shutil.copytree(ROOT / "optim", site, ignore=shutil.ignore_patterns("*.so", ".*"))
    variables = {
        "CFLAGS": " ".join([*SANITIZE, "-fno-sanitize=vptr", "-O1"]),  # -O2 takes 3 times as long
        "CUDA_HOME": os.devnull,
        "PYTHONPATH": str(site),
    }
    command = [sys.executable, "-c", BUILD_INTO, site / "fused_optim", place]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)
    return site, list(site.rglob("*.so"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "threads"),
    [
        ([f"--backend={ISA}"], "1"),
        # Those that take no back end. ASan holds freed memory back, which looks like a leak.
        ([*OF_THE_GLUE, "-k", f"not ({OF_BACK_ENDS} or leak_nothing)"], "2"),
    ],
    ids=["kernels", "threads_and_lifetimes"],
)
def test_library_and_glue(sanitized_package, tmp_path, arguments, threads):
    site, libraries = sanitized_package
    assert len(libraries) == 2
    variables = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path)}
    run_sanitized(libraries, tmp_path, *arguments, OMP_NUM_THREADS=threads, **variables)
