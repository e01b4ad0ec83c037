"""The averaged weights, as a checkpoint of the model."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import fused_optim
from helpers import assert_identical, train


def test_it_is_torchs_average_with_the_models_other_entries():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = fused_optim.AdamW(list(model.parameters())[:-1], lr=0.1, ema_decay=0.5)
    assert_identical(optimizer.ema_state_dict(model), model.state_dict())
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(3):
        model(torch.randn(4, 3))
        train(optimizer)
        averaged.update_parameters(model)

    before = copy.deepcopy(model.state_dict())
    saved = optimizer.ema_state_dict(model)
    assert_identical(model.state_dict(), before)
    train(optimizer)  # which a copy does not follow
    assert_close(saved, averaged.module.state_dict())
    assert saved["0.weight"].data_ptr() == saved["2.weight"].data_ptr()


def test_it_has_the_models_dtype():
    model = nn.Linear(3, 3).bfloat16()
    train(optimizer := fused_optim.SGD(model.parameters(), lr=0.1, ema_decay=0.5), steps=2)
    average = optimizer.state[model.weight]["ema"]
    assert_identical(optimizer.ema_state_dict(model)["weight"], average.bfloat16())


def test_bad_calls():
    model = nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="made with ema_decay"):
        fused_optim.SGD(model.parameters()).ema_state_dict(model)
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        fused_optim.SGD(model.parameters(), ema_decay=0.5).ema_state_dict(copy.deepcopy(model))


def test_autocast_does_not_keep_the_other_weights():
    model, inputs = nn.Linear(3, 3), torch.ones(3)
    train(optimizer := fused_optim.SGD(model.parameters(), lr=1, ema_decay=0.5), steps=2)
    with torch.autocast("cpu"):
        plain = model(inputs)
        with optimizer.ema_weights():
            assert not torch.equal(model(inputs), plain)
        assert_identical(model(inputs), plain)
