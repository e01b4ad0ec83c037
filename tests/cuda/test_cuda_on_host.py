"""The CUDA planner and per-thread code at their real limits."""

import ctypes

import pytest
import torch

import fused_optim
from benchmarks.workloads import WORKLOADS
from fused_optim._native import _C, ISA
from helpers import assert_identical, clones, largest_allocation, make_params, set_grads, snapshot
from native_programs import cuda_on_host
from orthogonal import Products, newton_schulz, with_spectrum


class Grid:
    def __init__(self, path):
        library = ctypes.CDLL(str(path))
        self.launches = ctypes.c_int64.in_dll(library, "fo_host_launches")
        self.bytes = ctypes.c_int64.in_dll(library, "fo_host_bytes")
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
    [("gpt2", 1, 3), ("gpt2", 10, 3), ("gpt2", 13, 4), ("tiny", 1, 2), ("many", 1, 8)],
)
def test_launches_for_an_adamw_step(workload, groups, launches, grid):
    optimizer, _ = unbacked_adamw(WORKLOADS[workload], torch.float32, groups)
    grid.edge_blocks.value = grid.launches.value = 0
    optimizer.step()
    assert grid.launches.value == launches


@pytest.mark.parametrize("shape", [(2048, 8192), (8192, 2048), (2048, 2048), (512, 2048)], ids=str)
def test_muons_products_and_bytes_on_a_llamas_matrices(shape, grid):
    param = torch.empty(shape)
    param.grad = torch.empty(shape)
    optimizer = fused_optim.Muon([param])
    optimizer.state[param] = {"momentum_buffer": torch.empty(shape)}
    grid.edge_blocks.value, grid.bytes.value = 1, 0
    with Products(run=False) as products:
        workspace = largest_allocation(optimizer.step)
    n, m = sorted(shape)
    upper = (1 + 512 / n) / 2 if n >= 1024 else 1  # of a symmetric product, in strips of 512 rows
    if m >= 1.5 * n:  # XXᵀ and QX twice; then Z five times, and Q, S and R three times each
        assert products.multiplications == 2 * (upper + 1) * n * n * m + 14 * upper * n**3
    else:
        assert products.multiplications == 5 * ((upper + 1) * n * n * m + upper * n**3)
    assert products.dtypes == {torch.float16}
    assert grid.bytes.value == 28 * n * m
    assert workspace == 2 * (2 * n * m + (5 if m > n else 2) * n * n)


@pytest.mark.slow
@pytest.mark.parametrize("spectrum", ["flat", "power-law", "exponential", "low-rank"])
def test_muons_error_at_a_real_size(spectrum, grid):
    param = torch.zeros(1024, 2048)
    param.grad = with_spectrum(spectrum, *param.shape)
    with Products(in_fp32=True):
        fused_optim.Muon([param], lr=1, momentum=0).step()
    exact = newton_schulz(param.grad)
    torchs = (newton_schulz(param.grad, dtype=torch.bfloat16) - exact).norm()
    assert (-param - exact).norm() <= torchs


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
