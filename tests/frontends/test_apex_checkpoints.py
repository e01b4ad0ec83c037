"""The apex classes save in apex's layout, and load that or torch's."""

import copy
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import fused_optim
from apex_cases import LR, every_case, every_class, everything, grouped, make
from fused_optim import apex
from helpers import (
    assert_identical,
    clones,
    make_params,
    params_of,
    train,
    twins,
)

ADAM_KEYS = "lr bias_correction betas eps weight_decay step"
LAYOUTS = {
    "FusedAdagrad": ("lr eps weight_decay", "sum"),
    "FusedAdam": (ADAM_KEYS, "exp_avg exp_avg_sq"),
    "FusedSGD": ("lr momentum dampening weight_decay nesterov", "momentum_buffer"),
    "FusedLAMB": (f"{ADAM_KEYS} grad_averaging max_grad_norm", "exp_avg exp_avg_sq"),
    "FusedNovoGrad": (f"{ADAM_KEYS} grad_averaging norm_type init_zero exp_avg_sq", "exp_avg"),
}
LAYOUTS["FusedMixedPrecisionLamb"] = LAYOUTS["FusedLAMB"]


def mixed_params(*dtypes, device="cpu"):
    return [make_params(device, dtype, [(5, 7)])[0] for dtype in dtypes]


@every_class
def test_checkpoints_have_apex_layout(name, options):
    optimizer = make(name, mixed_params(torch.float32, torch.float64), options)
    if name == "FusedSGD":
        optimizer.param_groups[0]["dampening"] = 0  # with it, the state has a count
    train(optimizer, steps=2)
    saved = optimizer.state_dict()
    group_keys, state_keys = (set(keys.split()) for keys in LAYOUTS[name])
    assert saved["param_groups"][0].keys() == {"params", *group_keys}
    assert [state.keys() for state in saved["state"].values()] == [state_keys] * 2
    if "step" in group_keys:
        count = "tensor([2], dtype=torch.int32)" if "Mixed" in name else "2"
        assert repr(saved["param_groups"][0]["step"]) == count


def test_novograd_saves_its_norms_by_precision():
    params = mixed_params(torch.float32, torch.float16, torch.float32, torch.float32)
    optimizer = apex.FusedNovoGrad(params)
    train(optimizer, skip=[2])
    norms = [torch.stack([params[i].grad.float().norm() for i in part]) for part in ([1], [0, 3])]
    assert_close(optimizer.state_dict()["param_groups"][0]["exp_avg_sq"], norms)


@every_case
@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_resuming_is_exact(name, options, how):
    params = mixed_params(
        torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.float32
    )
    first = make(name, grouped(params), options)
    first.set_grad_none = False
    train(first, steps=3, skip=[0])
    if how == "state_dict":
        second = make(name, grouped(clones(params)), options)
        saved = copy.deepcopy(first.state_dict())
        second.load_state_dict(saved)
        assert_identical(saved, first.state_dict())
    else:
        second = copy.deepcopy(first) if how == "deepcopy" else pickle.loads(pickle.dumps(first))
    train(first, second, steps=2)
    assert_identical(everything(second), everything(first))
    assert how == "state_dict" or second.set_grad_none is False


@pytest.mark.parametrize(
    ("source", "options", "name", "modes"),
    [
        (torch.optim.Adam, {"betas": (0.5, 0.8)}, "FusedAdam", {"adam_w_mode": False}),
        (torch.optim.AdamW, {"maximize": True}, "FusedAdam", {}),
        (torch.optim.AdamW, {}, "FusedAdam", {"capturable": True}),
        (torch.optim.Adagrad, {}, "FusedAdagrad", {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}, "FusedSGD", {}),
        (fused_optim.LAMB, {}, "FusedLAMB", {}),
        (fused_optim.NovoGrad, {}, "FusedNovoGrad", {}),
    ],
)
def test_takes_over_from_a_checkpoint_with_other_keys(source, options, name, modes, device):
    theirs = source(make_params(), lr=2 * LR, weight_decay=0.1, **options)
    train(theirs, steps=3)
    ours = make(name, twins(params_of(theirs), lambda p: p.detach().to(device, copy=True)), modes)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(ours, theirs, steps=2)
    for param, twin in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(param.cpu(), twin)


@pytest.mark.parametrize(
    ("source", "options", "name", "modes", "text"),
    [
        (torch.optim.Adam, {}, "FusedAdam", {}, "adam_w_mode=False"),
        (torch.optim.AdamW, {}, "FusedAdam", {"adam_w_mode": False}, "adam_w_mode=True"),
        (torch.optim.Adagrad, {}, "FusedAdagrad", {"adagrad_w_mode": True}, "w_mode=False"),
        (torch.optim.SGD, {"momentum": 0.9}, "FusedSGD", {"wd_after_momentum": True}, "um=False"),
        (fused_optim.LAMB, {"adam_w_mode": False}, "FusedLAMB", {}, "adam_w_mode=False"),
        (fused_optim.NovoGrad, {"reg_inside_moment": True}, "FusedNovoGrad", {}, "moment=True"),
    ],
)
def test_a_run_with_another_formula_is_refused(source, options, name, modes, text):
    train(theirs := source(make_params(), weight_decay=0.1, **options))
    with pytest.raises(ValueError, match=text):
        make(name, make_params(), modes).load_state_dict(theirs.state_dict())


@every_case
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpointing_changes_nothing_and_resumes_exactly(
    name, options, steps, flatten
):
    def built(params):
        return torch.nn.ParameterList(params), make(name, grouped(params), options)

    params = mixed_params(
        torch.float32, torch.bfloat16, torch.float32, torch.float16, torch.float32
    )
    (model, first), (_, untouched) = built(params), built(clones(params))
    train(first, untouched, steps=steps)
    first.zero_grad(set_to_none=True)
    how = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved = copy.deepcopy(get_optimizer_state_dict(model, first, options=how))
    other_model, second = built(clones(params))
    # A load from files fills in the keys that a new optimizer has.
    assert keys_of(get_optimizer_state_dict(other_model, second, options=how)) == keys_of(saved)
    set_optimizer_state_dict(other_model, second, saved, options=how)
    train(first, second, untouched, skip=[0, 4])  # a first gradient may come late
    train(first, second, untouched, steps=2)
    assert_identical(everything(first), everything(untouched))
    assert_identical(everything(second), everything(untouched))


def keys_of(tree):
    return str(torch.utils._pytree.tree_structure(tree))


@pytest.mark.parametrize(
    ("name", "edit", "text"),
    [
        ("FusedAdam", {"amsgrad": True}, "amsgrad"),
        ("FusedAdam", {"step": -1}, "whole number"),
        ("FusedAdam", {"step": "3"}, "whole number"),
        ("FusedAdam", {"params": [0]}, "size of optimizer's group"),
        ("FusedAdagrad", {"lr_decay": 0.1}, "lr_decay"),
        ("FusedNovoGrad", {"exp_avg_sq": [torch.ones(0), torch.ones(2)]}, "two vectors"),
        ("FusedNovoGrad", {"exp_avg_sq": None}, "exp_avg_norm"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(name, edit, text):
    optimizer = make(name, make_params(), {})
    train(optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0].update(edit)
    train(optimizer)
    before = everything(optimizer)
    with pytest.raises(ValueError, match=text):
        optimizer.load_state_dict(saved)
    assert_identical(everything(optimizer), before)
