"""The two sets of weights: nothing is lost between the modes, and no mix-up goes unnoticed."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import fused_optim
from cases import Case
from helpers import assert_identical, clones, make_params, params_of, snapshot, train, twins
from originals import original

ADAMW = Case("ScheduleFreeAdamW", {"lr": 0.1, "weight_decay": 0.1, "warmup_steps": 3})
SGD = Case("ScheduleFreeSGD", {"lr": 0.1, "momentum": 0.7})
both = pytest.mark.parametrize("case", [ADAMW, SGD], ids=lambda case: case.name)


def trained(case=ADAMW, dtype=torch.float64, device="cpu", **options):
    train(optimizer := case.ours(make_params(device, dtype), **options), steps=5)
    return optimizer


def overwrite(params, values):
    for param, value in zip(params, values, strict=True):
        param.detach().copy_(value)


@both
def test_eval_gives_the_librarys_weights(case, device):
    params = make_params(device, torch.float64)
    ours, theirs = case.ours(params), original(case.name, twins(params), **case.options)
    for _ in range(2):
        train(ours, theirs, steps=4, skip=(1,))
        for method in ("eval", "eval", "train", "train"):
            for optimizer in (ours, theirs):
                getattr(optimizer, method)()
            assert_close(params, params_of(theirs), rtol=1e-10, atol=1e-12, check_device=False)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "storage", [{}, {"master_weights": True}, {"state_dtype": "int8"}], ids=str
)
def test_eval_then_train_loses_nothing(case, dtype, storage):
    optimizer = trained(case, dtype, **storage)
    before = snapshot(optimizer)
    with torch.inference_mode():
        optimizer.eval()
    assert not torch.equal(params_of(optimizer)[5], before["params"][5])
    optimizer.train()
    assert_identical(snapshot(optimizer), before)


@both
def test_a_step_in_eval_mode_is_refused(case):
    new, used = getattr(fused_optim, case.name)(make_params()), trained(case)
    used.eval()
    for optimizer in (new, used):
        before = snapshot(optimizer)
        with pytest.raises(RuntimeError, match=r"eval mode.*optimizer.train\(\)"):
            train(optimizer)
        with (
            fused_optim.step_in_backward(optimizer),
            pytest.raises(RuntimeError, match="eval mode"),
        ):
            params_of(optimizer)[0].sum().backward()
        assert_identical(snapshot(optimizer), before)


@both
@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("optimizer_trains", [True, False])
@pytest.mark.parametrize("model_trains", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_checkpoint_in_any_mix_of_modes(case, dtype, model_trains, optimizer_trains, model_first):
    saved = trained(case, dtype)
    saved.train(model_trains)
    weights = clones(params_of(saved))
    saved.train(optimizer_trains)
    checkpoint = copy.deepcopy(saved.state_dict())
    saved.train()

    resumed = case.ours(params := make_params("cpu", dtype))
    if model_first:
        overwrite(params, weights)
    resumed.load_state_dict(checkpoint)
    resumed.load_state_dict(resumed.state_dict())  # as Accelerate does
    overwrite(params, weights)
    if not model_trains:
        with pytest.raises(RuntimeError, match="eval mode"):
            train(resumed)
    resumed.train()
    if optimizer_trains and not model_trains:  # y was not saved anywhere
        assert_close(params, params_of(saved), rtol=0, atol=4 * torch.finfo(dtype).eps)
    else:
        train(saved, resumed, steps=2)
        assert_identical(snapshot(resumed), snapshot(saved))


@both
def test_checkpoints_in_eval_mode_cross_both_ways(case):
    params = make_params("cpu", torch.float64)
    ours, theirs = case.ours(params), original(case.name, twins(params), **case.options)
    train(ours, theirs, steps=4)
    ours.eval()
    theirs.eval()
    checkpoints = copy.deepcopy([theirs.state_dict(), ours.torch_state_dict()])
    for optimizer, checkpoint in zip((ours, theirs), checkpoints, strict=True):
        optimizer.load_state_dict(checkpoint)
        optimizer.train()
    train(ours, theirs, steps=2)
    assert_close(params, params_of(theirs), rtol=1e-10, atol=1e-12)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("trains", [True, False])
def test_distributed_checkpoint_into_a_new_optimizer(trains, tmp_path):
    model, other = nn.Linear(5, 3).double(), nn.Linear(5, 3).double()
    train(saved := ADAMW.ours(model.parameters()), steps=4)
    saved.train(trains)
    dcp.save(get_optimizer_state_dict(model, saved), checkpoint_id=tmp_path)
    resumed = fused_optim.ScheduleFreeAdamW(other.parameters())
    dcp.load(loaded := get_optimizer_state_dict(other, resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, resumed, loaded)
    other.load_state_dict(model.state_dict())
    saved.train()
    resumed.train()
    train(saved, resumed, steps=3)
    assert_close(params_of(resumed), params_of(saved), rtol=1e-12, atol=1e-12)


def test_weights_that_are_loaded_in_eval_mode_are_kept():
    optimizer = trained()
    optimizer.eval()
    overwrite(params_of(optimizer), best := make_params("cpu", torch.float64))
    optimizer.train()
    optimizer.eval()
    assert_close(params_of(optimizer), best)


@pytest.mark.parametrize("case", [ADAMW, Case("Prodigy", {"d0": 0.1})], ids=lambda case: case.name)
def test_weights_that_are_loaded_after_the_state_was_made(case):
    model = nn.Linear(5, 3)
    get_optimizer_state_dict(model, early := case.ours(model.parameters()))
    model.reset_parameters()
    late = case.ours(clones(params_of(early)))
    if case is ADAMW:
        early.eval()
        assert_identical(params_of(early), params_of(late))
        early.train()
    train(early, late, steps=4)
    assert_identical(snapshot(early), snapshot(late))


def test_a_combined_passes_the_mode_on():
    params = make_params()
    alone = ADAMW.ours(clones(params))
    member = fused_optim.ScheduleFreeAdamW(params, **ADAMW.options)
    combined = fused_optim.Combined(
        [member, fused_optim.SGD([nn.Parameter(torch.ones(2))])], ema_decay=0.5
    )
    with pytest.raises(RuntimeError, match="eval mode"):
        combined.step()
    combined.train()
    for _ in range(3):
        train(alone)
        for param, twin in zip(params, params_of(alone), strict=True):
            param.grad = twin.grad
        combined.step()
    with combined.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        member.eval()
    combined.eval()
    alone.eval()
    assert_identical(params, params_of(alone))
