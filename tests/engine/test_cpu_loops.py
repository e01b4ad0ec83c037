"""A CPU's quicker loops give what its plain one gives."""

import pytest
import torch
from torch.testing import assert_close

import fused_optim
from cases import Case
from fused_optim._native import _C
from helpers import assert_identical, make_params, set_grads, snapshot, train
from sparse_grads import sparse_grad

RULES = [
    Case("AdamW"),
    Case("Adam", {"weight_decay": 0.1, "maximize": True}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    Case("Lion", {"lr": 0.01}),
]
MIXES = [
    (torch.float32, {"state_dtype": "bfloat16"}),
    (torch.float32, {"state_dtype": "int8"}),
    (torch.float32, {"ema_decay": 0.9}),
    (torch.float32, {"accumulation_steps": 2}),
    (torch.bfloat16, {"state_dtype": "float32"}),
    (torch.bfloat16, {"master_weights": True}),
    (torch.bfloat16, {"ema_decay": 0.9}),
    (torch.bfloat16, {"accumulation_steps": 2}),
    (torch.bfloat16, {"state_dtype": "int8"}),
    (torch.bfloat16, {"state_dtype": "int8", "master_weights": True}),
]
# Each of these takes a mix back to the plain loop, in some calls or in all.
DEPARTURES = [
    {},
    {"stochastic_rounding": False},
    {"max_grad_value": 0.5},
    {"ema_decay": 0.9, "ema_overwrite_every": 2},
]


@pytest.mark.parametrize("case", RULES, ids=str)
@pytest.mark.parametrize(("dtype", "options"), MIXES, ids=str)
def test_the_usual_mixes_give_the_bits_of_the_portable_lanes(case, dtype, options, device):
    def run(device):
        torch.manual_seed(1)
        snapshots = []
        for more in DEPARTURES:
            params = make_params(device, dtype, [(13, 24), (67,)])
            train(optimizer := case.ours(params, **options | more), steps=4)
            snapshots.append(snapshot(optimizer))
        return snapshots

    here = run(device)
    _C.select_isa("portable")
    assert_close(here, run("cpu"), rtol=0, atol=0, check_device=False)


def step_densely(optimizer, params, index):
    train(optimizer)


def step_with_gaps(optimizer, params, index):
    train(optimizer, skip=[index % 2])


def step_scaled(optimizer, params, index):
    scaler = torch.amp.GradScaler(params[0].device.type, init_scale=4.0)
    for param in params:
        param.grad = scaler.scale(grad := torch.randn_like(param))
    scaler.step(optimizer)
    assert_identical(param.grad, grad)


def step_scaled_and_sparse(optimizer, params, index):
    scaler = torch.amp.GradScaler(params[0].device.type, init_scale=4.0)
    for param in params:
        param.grad = scaler.scale(sparse_grad(param, [0, 2, 2, 4]))
    scaler.step(optimizer)


@pytest.mark.parametrize(
    ("name", "dtype", "options", "step"),
    [
        ("Adafactor", torch.bfloat16, {"state_dtype": "float32"}, step_densely),
        ("RowwiseAdagrad", torch.bfloat16, {}, step_densely),
        ("Adam", torch.float32, {"accumulation_steps": 2}, step_with_gaps),
        ("Adam", torch.float32, {"fused": True}, step_scaled),
        ("Adam", torch.float32, {"state_dtype": "bfloat16", "fused": True}, step_scaled_and_sparse),
    ],
)
def test_a_limit_that_is_never_reached_changes_no_bit(name, dtype, options, step, device):
    """It takes every call to the plain loop. Without it, these are a usual mix or close to one."""

    def run(**more):
        torch.manual_seed(1)
        params = make_params(device, dtype, [(45, 56), (67,)])
        optimizer = Case(name).ours(params, **options, **more)
        for index in range(4):
            step(optimizer, params, index)
        return snapshot(optimizer)

    assert_identical(run(), run(max_grad_value=1e30))


def test_unusual_fp16_weights_round_alike_in_any_lane(device):
    """One in every 67, so that most turns of a loop have none."""
    weights = torch.randn(64 * 67, dtype=torch.float16)
    weights[::67] = torch.tensor([0, -3e-6, 6.2e-5, torch.nan, torch.inf, -65504, 2e-5] * 10)[:64]
    results = []
    for more in ({}, {"max_grad_value": 1e30}):
        param = torch.nn.Parameter(weights.to(device, copy=True))
        param.grad = torch.full_like(param, 0.123)
        fused_optim.SGD([param], lr=1e-4, **more).step()
        results.append(param.detach())
    assert_identical(*results)
    assert not torch.equal(results[0].cpu()[::67].nan_to_num(), weights[::67].nan_to_num())


def widest_nan():
    """As a GPU makes it. Any increment for rounding would carry it over to zero."""
    return torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8"}, {"state_dtype": "float32"}])
@pytest.mark.parametrize("source", ["lr", "norm"])
def test_a_nan_from_fp32_reaches_bf16_weights(source, options, device):
    narrow, wide = make_params(device, torch.bfloat16, [(16, 16)]), make_params(device, shapes=[()])
    lr = torch.tensor(0.1, device=device)
    optimizer = fused_optim.Adam([*narrow, *wide], lr=lr, max_grad_norm=1.0, **options)
    set_grads([*narrow, *wide])
    (lr if source == "lr" else wide[0].grad).copy_(widest_nan())
    optimizer.step()
    assert narrow[0].isnan().all()


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("bits", [0x7FFF, -1], ids=hex)
def test_a_bf16_nan_stays_in_its_element(bits, stochastic, device):
    (param,) = make_params(device, torch.bfloat16, [(256,)])
    optimizer = fused_optim.Adam([param], stochastic_rounding=stochastic)
    set_grads([param])
    param.grad.view(torch.int16)[::3] = bits
    optimizer.step()
    for array in (param, *(optimizer.state[param][key] for key in ("exp_avg", "exp_avg_sq"))):
        assert_identical(array.isnan(), param.grad.isnan())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_norm_joins_ordinary_tiles_and_ones_whose_squares_overflow(dtype, device):
    size = torch.finfo(dtype).max ** 0.5
    for scale in (1, size * 2**-30, size * 4):
        (param,) = make_params(device, dtype, [(5000,)])
        set_grads([param])
        param.grad[1500:1600] *= scale
        expected = (param.grad.double() / scale).norm() * scale
        optimizer = fused_optim.SGD([param], max_grad_norm=1.0)
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(expected.item(), rel=1e-6)
