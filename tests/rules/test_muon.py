"""Muon against torch's. That iterates in bf16, so they agree only to a share of each update."""

import copy

import pytest
import torch
from torch.nn import Parameter

import fused_optim
from helpers import (
    HALVES,
    assert_identical,
    clones,
    largest_allocation,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
    widened,
)
from orthogonal import Products, ReferenceMuon

MATRICES = [(8, 40), (40, 8), (8, 40), (1, 9), (33, 17), (8, 40), (40, 8)]
OPTIONS = [
    {},
    {"nesterov": False, "momentum": 0.5, "weight_decay": 0},
    {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 2.0},
    {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "eps": 100.0},
    {"ns_steps": 0},
]


def assert_step_matches(ours, oracle, share=0.06):
    """One more step of each, from the same weights."""
    start = [widened(param) for param in params_of(ours)]
    for twin, value in zip(params_of(oracle), start, strict=True):
        twin.data = value.clone()
    train(ours, oracle)
    for param, twin, value in zip(params_of(ours), params_of(oracle), start, strict=True):
        rounding = torch.finfo(param.dtype).eps * twin.norm() / 2
        assert (widened(param) - twin).norm() <= share * (twin - value).norm() + rounding


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES], ids=str)
def test_each_step(options, dtype, device):
    params = make_params(device, dtype, MATRICES)
    ours, oracle = (
        fused_optim.Muon(params, lr=0.1, **options),
        torch.optim.Muon(twins(params), lr=0.1, **options),
    )
    for _ in range(4):
        assert_step_matches(ours, oracle)


@pytest.mark.parametrize(
    "form",
    [lambda x: x.t().contiguous().t(), lambda x: x.repeat(2, 2)[::2, ::2]],
    ids=["transposed", "gaps"],
)
def test_other_strides_and_groups(form, device):
    params = [
        Parameter(form(param.detach())) for param in make_params(device, shapes=MATRICES)
    ] + make_params(device, shapes=MATRICES)

    def groups(params):
        return [{"params": params[:9]}, {"params": params[9:], "ns_steps": 1, "lr": 0.3}]

    assert_step_matches(
        fused_optim.Muon(groups(params), lr=0.1), torch.optim.Muon(groups(twins(params)), lr=0.1)
    )


def test_more_matrices_than_fit_in_a_batch():
    params = make_params(shapes=[(4, 30000)] * 30)
    ours, oracle = fused_optim.Muon(params, lr=0.1), ReferenceMuon(twins(params), lr=0.1)
    assert_step_matches(ours, oracle)
    assert 2**20 < largest_allocation(ours.step) <= 2 * 4 * 2**19


def test_large_matrices():
    params = make_params(shapes=[(387, 400), (600, 385)])
    assert_step_matches(fused_optim.Muon(params, lr=0.1), ReferenceMuon(twins(params), lr=0.1))


def test_cost_is_linear_in_groups():
    params = make_params(shapes=[(4, 4)] * 2000)
    groups = [{"params": [param], "lr": 0.1 + i / 1e4} for i, param in enumerate(params)]
    train(optimizer := fused_optim.Muon(groups))
    with Products() as products:
        optimizer.step()
    assert products.calls == 15  # one batch, and so one table of groups


def test_empty_matrix_and_zero_gradient(device):
    params = [Parameter(torch.ones(shape, device=device)) for shape in [(0, 3), (3, 3)]]
    train(fused_optim.Muon(params, weight_decay=0), scale=0)
    assert (params[1] == 1).all()


def test_bf16_buffer_is_not_normalised(device):
    param = Parameter(torch.zeros(4, 4, dtype=torch.bfloat16, device=device))
    param.grad = torch.full_like(param, 8)
    optimizer = fused_optim.Muon([param], momentum=0.5, nesterov=False)
    optimizer.step()
    assert (optimizer.state[param]["momentum_buffer"] == 4).all()
    assert (param.grad == 8).all()


def test_checkpoints_cross_both_ways(device):
    params = make_params(device, shapes=MATRICES)
    oracle, current = torch.optim.Muon(twins(params), lr=0.1), fused_optim.Muon(params, lr=0.1)
    for cls in (torch.optim.Muon, fused_optim.Muon):
        train(current, oracle, steps=2)
        checkpoint, current = copy.deepcopy(current.state_dict()), cls(params)
        for state in checkpoint["state"].values() if cls is fused_optim.Muon else ():
            del state["step"]  # as if torch had trained from the start
        current.load_state_dict(checkpoint)
    assert_step_matches(current, oracle)


def test_autocast_changes_nothing(device):
    params = make_params(device, shapes=MATRICES)
    inside, outside = fused_optim.Muon(params), fused_optim.Muon(copies := clones(params))
    set_grads(params, copies)
    with torch.autocast(device.type, torch.float16):
        inside.step()
    outside.step()
    assert_identical(snapshot(inside), snapshot(outside))


@pytest.mark.parametrize(
    ("group", "error", "cause"),
    [
        ({"params": [torch.ones(3)]}, RuntimeError, "only dense matrices"),
        ({"params": [torch.ones(3, 3)], "ns_steps": 100}, ValueError, "less than 100"),
    ],
)
def test_bad_later_group_changes_nothing(group, error, cause):
    optimizer = fused_optim.Muon(make_params(shapes=MATRICES))
    optimizer.add_param_group(dict(group))
    before = snapshot(optimizer)
    with pytest.raises(error, match=cause):
        train(optimizer)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("other", ["second_momentum_buffer", "momentum_buffer", "grad"])
def test_row_state_that_overlaps_is_refused(other, device):
    first, second = params = make_params(device, shapes=[(4, 6)] * 2)
    optimizer = fused_optim.Muon(params, row_beta=0.9)
    train(optimizer, steps=2)
    memory = {"grad": first.grad, **optimizer.state[first]}[other]
    optimizer.state[second]["second_momentum_buffer"] = memory.view(-1, 1)[-4:]
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"second_momentum_buffer.*Nothing was changed"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
