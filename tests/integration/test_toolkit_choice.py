"""Which CUDA compiler a build takes or asks for, and which GPUs it compiles for."""

import os

import pytest
import torch

from environments import fake_torch
from fused_optim_rebuild import Torch
from tools import build_backend, cuda_toolkit, package_build
from tools.cuda_toolkit import NoToolkit, covering
from tools.native_build import TORCHES_VARIABLE

FROM_PYPI = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={}.*"
# What `nvcc --list-gpu-code` prints.
CUDA_12_1 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
CUDA_13_0 = [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a torch, and a toolkit that answers as nvcc of that version does."""

    def set_up(version, cuda, toolkit=None, complaint=None):
        monkeypatch.setenv(TORCHES_VARIABLE, str(fake_torch(tmp_path, version, cuda)))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
        if toolkit:
            rest = f"echo '{complaint}' >&2; exit 1" if complaint else f"echo '#$ TOP={tmp_path}'"
            (nvcc := tmp_path / "bin/nvcc").parent.mkdir()
            nvcc.write_text(
                f'#!/bin/sh\n[ "$1" = --version ] && exec echo "tools, release {toolkit},"\n{rest}'
            )
            nvcc.chmod(0o755)
        return package_build.choose_toolkit(package_build.find_torches())

    return set_up


@pytest.mark.parametrize(
    ("cuda", "toolkit"), [("12.6", "12.1"), ("12.6", "12.9"), ("13.0", "12.8"), ("13.0", "13.2")]
)
def test_a_suitable_toolkit_is_used(machine, tmp_path, cuda, toolkit):
    assert machine("2.14.1", cuda, toolkit).folder == tmp_path
    assert build_backend.get_requires_for_build_wheel() == []


@pytest.mark.parametrize(
    ("cuda", "toolkit", "complaint", "reason", "requires"),
    [
        ("13.0", None, None, "no nvcc was found", [FROM_PYPI.format("13.0")]),
        ("13.2", "12.0", None, "is CUDA 12.0, and the kernels need", [FROM_PYPI.format("13.2")]),
        ("13.0", "14.0", None, "newer than torch's CUDA 13", [FROM_PYPI.format("13.0")]),
        ("13.0", "12.1", "error: unsupported GNU", "unsupported GNU", [FROM_PYPI.format("13.0")]),
        ("12.8", "13.0", None, "newer than torch's CUDA 12", []),
        ("12.8", None, None, "install a CUDA 12 toolkit", []),
        (None, "13.0", None, "not a CUDA build", []),
    ],
)
def test_an_unsuitable_toolkit_is_not(machine, cuda, toolkit, complaint, reason, requires):
    chosen = machine("2.17.0.dev20270101", cuda, toolkit, complaint)
    assert isinstance(chosen, NoToolkit)
    assert reason in str(chosen)
    assert build_backend.get_requires_for_build_wheel() == requires


def test_cuda_can_be_turned_off(machine, monkeypatch):
    machine("2.14.1+cu130", "13.0", "13.0")
    monkeypatch.setenv("CUDA_HOME", os.devnull)
    assert isinstance(package_build.choose_toolkit(package_build.find_torches()), NoToolkit)
    assert build_backend.get_requires_for_build_wheel() == []


def test_a_wheel_for_other_machines_is_not_built_without_cuda_by_mistake(machine, tmp_path):
    machine("2.14.1+cu128", "12.8")
    with pytest.raises(SystemExit, match="would lack CUDA kernels, as no nvcc was found"):
        package_build.build_into(tmp_path, tmp_path)


def test_old_torch_is_refused(machine):
    machine("2.9.1+cpu", None)
    with pytest.raises(SystemExit, match=r"has torch 2\.9\.1\+cpu"):
        build_backend.get_requires_for_build_wheel()


@pytest.mark.parametrize(
    ("known", "processor", "expected"),
    [
        (CUDA_12_1, "x86_64", "7.0 8.0 9.0+PTX"),
        (CUDA_12_1, "aarch64", "7.0 7.2 8.0 8.7 9.0+PTX"),
        (CUDA_13_0, "x86_64", "7.5 8.0 9.0+PTX 10.0 12.0"),
        (CUDA_13_0, "aarch64", "7.5 8.0 8.7 9.0+PTX 10.0 11.0 12.0"),
    ],
)
def test_default_architectures(known, processor, expected):
    assert covering([divmod(number, 10) for number in known], processor) == expected.split()


def test_default_architectures_cover_this_torch(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    toolkit = package_build.choose_toolkit(package_build.find_torches())
    if isinstance(toolkit, NoToolkit):
        pytest.skip(str(toolkit))
    names = [name.removesuffix("+PTX") for name in cuda_toolkit.architectures(toolkit)]
    ours = list(map(cuda_toolkit.parse_version, names))
    for name in torch._C._cuda_getArchFlags().split():
        gpu = divmod(int(name.split("_")[1].rstrip("af")), 10)
        by_ptx, too_old = gpu > max(ours), gpu < cuda_toolkit.OLDEST_ARCHITECTURE
        assert by_ptx or too_old or any(a[0] == gpu[0] and a <= gpu for a in ours), name


def test_a_list_meant_for_torch_loses_what_is_too_old(machine, monkeypatch):
    toolkit = machine("2.14.1+cu126", "12.6", "12.6")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.0;7.0 9.0+PTX")
    assert cuda_toolkit.architectures(toolkit) == ["7.0", "9.0+PTX"]
    for wrong, message in (("6.1", "7.0 or later"), ("Ampere", "not 'Ampere'")):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wrong)
        with pytest.raises(SystemExit, match=message):
            cuda_toolkit.architectures(toolkit)


def test_only_official_builds_of_a_release_share_glue(tmp_path):
    def glue(version):
        return Torch.at(fake_torch(tmp_path / version, version)).glue

    assert len({glue(f"2.14.1+{label}") for label in ("cpu", "cu126", "cu130", "rocm7.2")}) == 1
    others = ["2.14.1+xpu", "2.14.0+cpu", "2.14.1", "2.14.1+git0123456", "2.14.1.dev1+cpu"]
    assert len(set(map(glue, others))) == len(others)
