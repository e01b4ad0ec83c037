"""Most tests take `device`, and so run on every back end that this machine has."""

import os

import pytest
import torch

import native_programs
from fused_optim._native import _C, ISA

BACKENDS = [*_C.supported_isas(), "cuda-on-host", *(["cuda"] if torch.cuda.is_available() else [])]


def pytest_addoption(parser):
    parser.addoption(
        "--backend", action="append", choices=BACKENDS, help="run only the tests of this back end"
    )
    parser.addoption(
        "--sanitized", action="store_true", help="build cuda-on-host with ASan and UBSan"
    )


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # spinning thread pools would fight over the cores


def pytest_collection_modifyitems(config, items):
    def backend_of(item):
        return (
            "cuda"
            if item.get_closest_marker("gpu")
            else getattr(getattr(item, "callspec", None), "params", {}).get("device")
        )

    if chosen := config.getoption("backend"):
        items[:] = [item for item in items if backend_of(item) in chosen]


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) and torch.cuda.device_count() < (
        needed := marker.kwargs.get("count", 1)
    ):
        pytest.skip(f"needs {needed} GPU(s)")


@pytest.fixture(params=BACKENDS)
def device(request):
    if request.param == "cuda-on-host":
        _C.load_cuda_on_host(
            str(native_programs.cuda_on_host(sanitized=request.config.getoption("sanitized")))
        )
    elif request.param != "cuda":
        _C.select_isa(request.param)
    yield torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
    _C.select_isa(ISA)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
