"""torch.amp.GradScaler, with the unscaling left to it and with `fused=True`."""

import pytest
import torch

import fused_optim
from cases import every_optimizer
from helpers import (
    assert_identical,
    assert_matches,
    make_params,
    set_grads,
    snapshot,
    twins,
)
from scaling import either_way, scaled_step


@every_optimizer
@either_way
@pytest.mark.parametrize("unscale_first", [False, True])
def test_overflowing_steps_are_as_if_they_had_not_been(case, fused, unscale_first, device):
    params = make_params(device)
    ours, oracle = case.ours(params, fused=fused), case.oracle(wide := twins(params))
    scaler = torch.amp.GradScaler(device.type)
    for index, overflow in enumerate([True, False, False, True, False]):
        set_grads(params, wide)
        before = snapshot(ours)
        scaled_step(scaler, ours, overflow, unscale_first)
        if not overflow:
            oracle.step()
            assert_matches(ours, oracle)
            assert_identical(
                [param.grad.cpu().double() for param in params], [twin.grad for twin in wide]
            )
        elif index > 0:
            assert_identical(snapshot(ours), before)
    assert scaler.get_scale() == 2**14


@either_way
def test_dampened_sgd_after_a_skipped_first_step(fused, device):
    param = torch.zeros(3, device=device)
    optimizer = fused_optim.SGD([param], lr=1, momentum=0.9, dampening=0.5, fused=fused)
    scaler = torch.amp.GradScaler(device.type)
    for overflow in (True, False):
        param.grad = torch.ones_like(param)
        scaled_step(scaler, optimizer, overflow)
    assert param.tolist() == [-1] * 3


def test_found_inf_as_a_plain_zero(device):
    param = torch.zeros(3, device=device)
    param.grad = torch.ones_like(param)
    optimizer = fused_optim.SGD([param], lr=1, fused=True)
    optimizer.grad_scale, optimizer.found_inf = None, 0
    optimizer.step()
    assert param.tolist() == [-1] * 3
