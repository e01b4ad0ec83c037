"""16-bit tensors keep what matters, and results do not depend on where they were computed."""

import pytest
import torch
from torch.nn import Parameter

import fused_optim
from cases import ONE_EACH, every_optimizer
from fused_optim._native import _C, ISA
from helpers import HALVES, assert_identical, make_params, snapshot, train


def test_fp16_adam_with_zero_gradient(device):
    param = Parameter(torch.ones(9, dtype=torch.float16, device=device))
    param.grad = torch.zeros_like(param)
    optimizer = fused_optim.Adam([param])
    optimizer.step()
    assert param.tolist() == [1] * 9
    assert optimizer.state[param]["exp_avg_sq"].dtype == torch.float32


def test_fp16_adagrad_keeps_a_small_initial_sum():
    (param,) = make_params(dtype=torch.float16, shapes=[(1,)])
    optimizer = fused_optim.Adagrad([param], initial_accumulator_value=1e-10)
    assert optimizer.state[param]["sum"].item() == pytest.approx(1e-10, rel=1e-6, abs=0)


@pytest.mark.parametrize("state_dtype", HALVES, ids=str)
def test_slow_16_bit_average_does_not_freeze(state_dtype, device):
    param = Parameter(torch.zeros(256, dtype=torch.bfloat16, device=device))
    optimizer = fused_optim.Adam([param])
    optimizer.state[param] = {
        "step": 0,
        **{key: torch.zeros_like(param, dtype=state_dtype) for key in ("exp_avg", "exp_avg_sq")},
    }
    for grad, expected in [(1.0, 0.777), (0.01, 0.173)]:
        param.grad = torch.full_like(param, grad)
        for _ in range(1500):
            optimizer.step()
        assert optimizer.state[param]["exp_avg_sq"].float().mean().item() == pytest.approx(
            expected, rel=0.02
        )


def test_rounding_of_state_is_unbiased_for_each_element(device):
    """The sum of 2,000 ones, which rounding to nearest would stop at 256."""
    param = Parameter(torch.zeros(512, dtype=torch.bfloat16, device=device))
    param.grad = torch.ones_like(param)
    optimizer = fused_optim.Adagrad([param])
    for _ in range(2000):
        optimizer.step()
    sums = optimizer.state[param]["sum"].float()
    assert sums.mean().item() == pytest.approx(2000, rel=0.02)
    assert (sums - 2000).abs().max() < 400  # four and a half standard deviations of the walk


def test_centered_rmsprop_survives_a_constant_gradient(device):
    param = Parameter(torch.zeros(200, device=device))
    param.grad = torch.linspace(0.1, 3, 200, device=device)
    optimizer = fused_optim.RMSprop([param], alpha=0.5, centered=True)
    for _ in range(60):
        optimizer.step()
    assert param.isfinite().all()


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_non_finite_gradients_show_as_in_torch(case, dtype, device):
    def run(make, dtype, device):
        param = Parameter(torch.ones(3, dtype=dtype, device=device))
        param.grad = torch.tensor([1, torch.nan, torch.inf], dtype=dtype, device=device)
        make([param]).step()
        return param.isfinite().tolist()

    assert run(case.ours, dtype, device) == run(case.oracle, torch.float64, "cpu")


def seeded_run(case, dtype, device="cpu", shapes=((40, 33), (7,))):
    torch.manual_seed(1)
    optimizer = case.ours(make_params(device, dtype, shapes))
    train(optimizer, steps=3)
    return snapshot(optimizer)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bit_identical_for_any_thread_count(case, dtype, threads):
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append(
            seeded_run(case, dtype, shapes=[(301, 333), (5,), (0,), (70001,), *[(900,)] * 40])
        )
    assert_identical(runs[1:], runs[:1] * 2)


def test_long_work_is_shared_without_gaps_or_repeats(threads):
    threads(3)
    params = [torch.zeros(size) for size in (5_000_001, 3, 4_000_000)] + [
        torch.zeros(99, dtype=torch.float64)
    ]
    for param in params:
        param.grad = torch.ones_like(param)
    fused_optim.SGD(params, lr=1).step()
    assert all((param == -1).all() for param in params)


@pytest.mark.parametrize(
    "case", [case for case in ONE_EACH if not case.takes_sums], ids=lambda case: case.name
)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_bit_identical_on_every_back_end(case, dtype, device):
    here = seeded_run(case, dtype, device)
    _C.select_isa(ISA)
    torch.testing.assert_close(here, seeded_run(case, dtype), rtol=0, atol=0, check_device=False)


def test_torch_generator_is_not_used(device):
    optimizer = fused_optim.Adam(make_params(device, torch.bfloat16))
    train(optimizer)
    before = torch.get_rng_state()
    optimizer.step()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16], ids=["default", "assigned"])
def test_centered_rmsprop_with_a_steady_bf16_gradient(state_dtype, device):
    param = Parameter(torch.zeros(1024, dtype=torch.bfloat16, device=device))
    optimizer = fused_optim.RMSprop([param], lr=1e-3, centered=True)
    if state_dtype:
        optimizer.state[param] = {
            "step": 0,
            "square_avg": torch.zeros_like(param),
            "grad_avg": torch.zeros_like(param),
        }
    for _ in range(600):
        param.grad = (1 + 0.1 * torch.randn(1024)).to(param)
        optimizer.step()
    assert param.abs().max() < 8
