"""The C tests, on this CPU and, under qemu, with the NEON lanes."""

import platform
import shutil
import subprocess

import pytest

from fused_optim._native import _C
from native_programs import kernels_test, lanes_tests

HERE = platform.machine()
can_emulate = shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")
emulated = pytest.mark.skipif(not can_emulate, reason="needs gcc-aarch64-linux-gnu and qemu-user")
TARGETS = [(HERE, isa) for isa in _C.supported_isas()]
EMULATED = [("aarch64", isa) for isa in ("neon", "portable")] if HERE != "aarch64" else []


def output(machine, *command):
    result = subprocess.run(
        [*([] if machine == HERE else [f"qemu-{machine}"]), *command],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("machine", "isa"),
    [*TARGETS, (HERE, "cuda"), *(pytest.param(*each, marks=emulated) for each in EMULATED)],
)
def test_lanes(machine, isa):
    assert [output(machine, program) for program in lanes_tests(machine, isa)] == ["ok\n"] * 2


@pytest.mark.parametrize(
    ("machine", "isa"),
    [target for target in TARGETS if target != (HERE, "portable")]
    # Compiling every kernel once more takes minutes.
    + [pytest.param(*each, marks=[emulated, pytest.mark.slow]) for each in EMULATED],
)
def test_kernels_give_the_bits_of_the_portable_lanes(machine, isa):
    expected = output(HERE, kernels_test(HERE), "portable").splitlines()
    assert len({line.split()[-1] for line in expected}) >= 16
    assert output(machine, kernels_test(machine), isa).splitlines() == expected
