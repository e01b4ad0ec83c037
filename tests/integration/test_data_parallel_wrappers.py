"""What DDP and FSDP1 hide from an optimizer: unaveraged gradients, and copies of the weights."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fused_optim
from helpers import assert_identical, snapshot
from ranks import two_ranks
from setups import fsdp1

pytestmark = pytest.mark.xdist_group("ranks")

WRAPPERS = {"DDP": DistributedDataParallel} | {
    f"{strategy}{' orig' * orig}": lambda model, strategy=strategy, orig=orig: fsdp1(
        model, sharding_strategy=ShardingStrategy[strategy], use_orig_params=orig
    )
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
    for orig in (False, True)
}
FSDP1 = list(WRAPPERS)[1:]


def backward(model):
    model(torch.full((3,), 1.0 + dist.get_rank())).sum().backward()


def no_sync_is_refused(wrapper):
    model = WRAPPERS[wrapper](nn.Linear(3, 2))
    optimizer = fused_optim.SGD(model.parameters(), accumulation_steps=4)
    backward(model)
    optimizer.step()
    optimizer.zero_grad()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with model.no_sync():
        backward(model)
    with pytest.raises(RuntimeError, match="accumulation_steps cannot be used with no_sync"):
        optimizer.step()
    assert_identical(optimizer.state_dict()["state"], before)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_no_sync_is_refused_with_accumulation(wrapper):
    two_ranks().run(no_sync_is_refused, wrapper)


def evaluation_between_the_pass_and_the_step():
    layer = nn.Linear(3, 2)
    optimizer = fused_optim.SGD(layer.parameters(), accumulation_steps=2)
    model = DistributedDataParallel(layer)  # later than the optimizer, as trainers make it
    refusal = pytest.raises(RuntimeError, match="no_sync")
    for passes, outcome in [([True], None), ([False, True], None), ([True, False], refusal)]:
        optimizer.zero_grad()
        for syncs in passes:
            with contextlib.nullcontext() if syncs else model.no_sync():
                backward(model)
        with torch.no_grad():
            model(torch.ones(3))
        with outcome or contextlib.nullcontext():
            optimizer.step()


def no_sync_under_zero():
    model = DistributedDataParallel(nn.Linear(3, 2))
    zero = ZeroRedundancyOptimizer(model.parameters(), fused_optim.SGD, accumulation_steps=2)
    with model.no_sync():
        backward(model)
    with pytest.raises(RuntimeError, match="no_sync"):
        zero.step()


def no_sync_with_a_copied_optimizer():
    layer = nn.Linear(3, 2)
    optimizer = fused_optim.SGD(layer.parameters(), accumulation_steps=2)
    backward(layer)
    optimizer.step()
    layer, optimizer = copy.deepcopy((layer, optimizer))
    with (model := DistributedDataParallel(layer)).no_sync():
        backward(model)
    with pytest.raises(RuntimeError, match="no_sync"):
        optimizer.step()


def no_sync_when_compiled():
    model = torch.compile(DistributedDataParallel(nn.Linear(3, 2)), backend="eager")
    optimizer = fused_optim.SGD(model.parameters(), accumulation_steps=2)
    backward(model)
    optimizer.step()
    with model.no_sync():
        backward(model)
    with pytest.raises(RuntimeError, match="no_sync"):
        optimizer.step()


@pytest.mark.parametrize(
    "check",
    [
        evaluation_between_the_pass_and_the_step,
        no_sync_under_zero,
        no_sync_with_a_copied_optimizer,
        pytest.param(no_sync_when_compiled, marks=pytest.mark.slow),
    ],
)
def test_no_sync(check):
    two_ranks().run(check)


def step_in_backward_is_refused(wrapper):
    optimizer = fused_optim.SGD(WRAPPERS[wrapper](nn.Linear(3, 2)).parameters())
    with pytest.raises(RuntimeError, match="cannot be used with FullyShardedDataParallel"):
        fused_optim.step_in_backward(optimizer)
    layer = nn.Linear(3, 2)
    with (
        fused_optim.step_in_backward(fused_optim.SGD(layer.parameters())),
        pytest.raises(RuntimeError, match="cannot be used with FullyShardedDataParallel")
        if wrapper.endswith("orig")
        else contextlib.nullcontext(),  # the optimizer no longer holds the model's parameters
    ):
        WRAPPERS[wrapper](layer)


@pytest.mark.parametrize("wrapper", FSDP1)
def test_step_in_backward_is_refused(wrapper):
    two_ranks().run(step_in_backward_is_refused, wrapper)


def evaluation_sees_the_averages(wrapper):
    single, inputs = nn.Linear(3, 2), torch.randn(4, 3)
    model = WRAPPERS["DDP" if wrapper == "ZeRO" else wrapper](copy.deepcopy(single))
    options = {"lr": 0.5, "ema_decay": 0.5}
    oracle = fused_optim.SGD(single.parameters(), **options)
    if wrapper == "ZeRO":
        stepped = ZeroRedundancyOptimizer(model.parameters(), fused_optim.SGD, **options)
    else:
        stepped = fused_optim.SGD(model.parameters(), **options)
    outputs = []
    for network, optimizer in ((single, oracle), (model, stepped)):
        outputs.append([])
        for _ in range(3):
            network(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                outputs[-1].append(network(inputs))
                with getattr(optimizer, "optim", optimizer).ema_weights():
                    outputs[-1].append(network(inputs))
    assert_close(*outputs)


@pytest.mark.parametrize("wrapper", [*FSDP1, "ZeRO"])
def test_ema_weights(wrapper):
    two_ranks().run(evaluation_sees_the_averages, wrapper)


def whole_tensors_are_stepped():
    single = nn.Linear(3, 2)
    model = WRAPPERS["NO_SHARD orig"](copy.deepcopy(single))
    optimizers = [fused_optim.LAMB(each.parameters()) for each in (single, model)]
    for each, optimizer in zip((single, model), optimizers, strict=True):
        each(torch.ones(3)).sum().backward()
        optimizer.step()
    assert_identical(*map(snapshot, optimizers))
    with pytest.raises(RuntimeError, match="LAMB needs whole tensors"):
        fused_optim.LAMB(WRAPPERS["NO_SHARD"](single).parameters())


def test_lamb_under_fsdp1_without_sharding():
    two_ranks().run(whole_tensors_are_stepped)


def wrapped_after_the_optimizer_was_made():
    for rule, options, cause in [
        (fused_optim.NovoGrad, {}, "needs whole tensors"),
        (fused_optim.SGD, {"max_grad_norm": 1.0}, "without a norm_group"),
        (fused_optim.Adam, {"state_dtype": torch.int8}, "could not save its blocks"),
    ]:
        optimizer = rule((layer := nn.Linear(3, 2)).parameters(), **options)
        backward(WRAPPERS["FULL_SHARD orig"](layer))
        with pytest.raises((RuntimeError, ValueError), match=cause):
            optimizer.step()


def test_fsdp1_that_comes_after_the_optimizer():
    two_ranks().run(wrapped_after_the_optimizer_was_made)
