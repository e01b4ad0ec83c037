"""The CUDA planner and per-thread code at their real limits."""

import ctypes

import pytest
import torch

import fused_optim
from benchmarks.workloads import WORKLOADS
from fused_optim._native import _C, ISA
from helpers import assert_identical, clones, make_params, set_grads, snapshot
from native_programs import cuda_on_host


class Grid:
    def __init__(self, path):
        library = ctypes.CDLL(str(path))
        self.launches = ctypes.c_int64.in_dll(library, "fo_host_launches")
        self.edge_blocks = ctypes.c_int64.in_dll(library, "fo_host_edge_blocks")


@pytest.fixture
def grid():
    path = cuda_on_host(tiny=False)
    _C.load_cuda_on_host(str(path))
    grid = Grid(path)
    yield grid
    grid.edge_blocks.value = -1
    _C.select_isa(ISA)


def unbacked_adamw(shapes, dtype, groups=1):
    """Its memory is only reserved: pages that nothing touches cost nothing."""
    params = [torch.empty(shape, dtype=dtype) for shape in shapes]
    optimizer = fused_optim.AdamW(
        [{"params": params[i::groups], "lr": 1 / (i + 1)} for i in range(groups)], weight_decay=0
    )
    for param in params:
        param.grad = torch.empty_like(param)
        optimizer.state[param] = {
            "step": 0,
            "exp_avg": torch.empty_like(param),
            "exp_avg_sq": torch.empty_like(param),
        }
    return optimizer, params


@pytest.mark.parametrize(
    ("workload", "groups", "launches"),
    [("gpt2", 1, 3), ("gpt2", 13, 3), ("tiny", 1, 2), ("many", 1, 8)],
)
def test_launches_for_an_adamw_step(workload, groups, launches, grid):
    optimizer, _ = unbacked_adamw(WORKLOADS[workload], torch.float32, groups)
    grid.edge_blocks.value = grid.launches.value = 0
    optimizer.step()
    assert grid.launches.value == launches


def test_offsets_past_two_billion(grid):
    optimizer, (param,) = unbacked_adamw([(2**31 + 16384 + 77,)], torch.bfloat16)
    for tensor in (
        param,
        param.grad,
        optimizer.state[param]["exp_avg"],
        optimizer.state[param]["exp_avg_sq"],
    ):
        tensor[:40000] = tensor[-40000:] = tensor is param.grad
    grid.edge_blocks.value = 2
    optimizer.step()
    assert param[:40000].tolist() == [-1] * 32768 + [0] * 7232
    assert param[-40000:].tolist() == [0] * (40000 - 16461) + [-1] * 16461


def test_strides_past_two_billion(device):
    param = (
        torch.empty(2**31 + 2, dtype=torch.bfloat16, device=device)
        .as_strided((2, 2), (2**31, 1))
        .zero_()
    )
    param.grad = torch.tensor([[1, 2], [3, 4]]).to(param)
    fused_optim.SGD([param], lr=1).step()
    assert param.tolist() == [[-1, -2], [-3, -4]]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
def test_real_limits_give_the_result_of_the_cpu(dtype, grid):
    params = make_params(dtype=dtype, shapes=[(2048,), (2049,), (10007,), *[(3,), (0,)] * 300])
    emulated, native = fused_optim.AdamW(params), fused_optim.AdamW(copies := clones(params))
    set_grads(params, copies)
    emulated.step()
    _C.select_isa(ISA)
    native.step()
    assert_identical(snapshot(emulated), snapshot(native))
