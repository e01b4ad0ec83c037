"""What a group or the whole model shares, when ranks hold different parameters."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import fused_optim
from helpers import clones, make_params
from originals import towards
from ranks import two_ranks, whole

pytestmark = pytest.mark.xdist_group("ranks")
SHAPES = [(7, 6), (9,), (4, 4)]
TARGETS = [torch.ones(shape) for shape in SHAPES]


def network():
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def fit(models, optimizers, steps=6):
    inputs = torch.randn(8, 6, dtype=torch.float64)
    for _ in range(steps):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
    return inputs


def prodigy_over_pipeline_stages(stages):
    """In some steps the second rank has no gradient, and must still join in."""
    single = make_params("cpu", torch.float64, SHAPES)
    copies, share = clones(single), slice(2, 3) if dist.get_rank() else slice(0, 2)
    ours = fused_optim.Prodigy(copies[share], d0=1e-2, norm_group=dist.group.WORLD, **stages)
    oracle = fused_optim.Prodigy(single, d0=1e-2, **stages)
    for index in range(9):
        towards(TARGETS, single, copies, skip=(2,) * (index % 3 == 0))
        ours.step()
        oracle.step()
    assert_close(copies[share], single[share], rtol=1e-9, atol=1e-12)
    assert ours.param_groups[0]["d"] == pytest.approx(oracle.param_groups[0]["d"], rel=1e-9)
    assert ours.param_groups[0]["d"] > 2e-2


@pytest.mark.parametrize("stages", [{}, {"max_grad_norm": 0.5, "skip_nonfinite": True}], ids=str)
def test_prodigy_over_pipeline_stages(stages):
    two_ranks().run(prodigy_over_pipeline_stages, stages)


def under_fsdp1():
    single = network()
    wrapped = FullyShardedDataParallel(copy.deepcopy(single), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match=r"Prodigy cannot be used under Fully.*norm_group"):
        fused_optim.Prodigy(wrapped.parameters())
    with pytest.raises(RuntimeError, match="AdamW with caution needs whole tensors"):
        fused_optim.AdamW(wrapped.parameters(), cautious=True)
    ours = fused_optim.Prodigy(wrapped.parameters(), d0=1e-3, fsdp_in_use=True)
    inputs = fit([wrapped, single], [ours, fused_optim.Prodigy(single.parameters(), d0=1e-3)])
    assert_close(wrapped(inputs), single(inputs), rtol=1e-9, atol=1e-12)


def test_under_fsdp1():
    two_ranks().run(under_fsdp1)


def schedule_free_pair(wrapper, single):
    model, cls = copy.deepcopy(single), fused_optim.ScheduleFreeAdamW
    if wrapper == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    elif wrapper == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    if wrapper == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), cls, lr=0.05, warmup_steps=3)
    return model, cls(model.parameters(), lr=0.05, warmup_steps=3)


def schedule_free_under(wrapper):
    single, oracle = schedule_free_pair(None, network())
    model, ours = schedule_free_pair(wrapper, single)
    for _ in range(2):
        for optimizer in (getattr(ours, "optim", ours), oracle):
            optimizer.train()
        inputs = fit([model, single], [ours, oracle], steps=3)
        for optimizer in (getattr(ours, "optim", ours), oracle):
            optimizer.eval()
        with torch.no_grad():
            assert_close(model(inputs), single(inputs), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2", "zero"])
def test_schedule_free(wrapper):
    two_ranks().run(schedule_free_under, wrapper)


def saved_in_different_modes(wrapper, trains):
    """Every rank loads the groups that the first one saved, as from a whole checkpoint."""
    model, ours = schedule_free_pair(wrapper, network())
    inner, options = getattr(ours, "optim", ours), StateDictOptions(full_state_dict=True)
    inner.train()
    inputs = fit([model], [ours])
    inner.train(not trains)
    if wrapper == "zero":
        ours.consolidate_state_dict()
        saved = [None if dist.get_rank() else ours.state_dict()]
    else:
        saved = [get_optimizer_state_dict(model, ours, options=options)]
    dist.broadcast_object_list(saved)
    checkpoint = copy.deepcopy(saved[0])
    inner.eval()
    with torch.no_grad():
        expected = model(inputs)
    inner.train()  # which also makes FSDP drop the weights that it gathered
    inner.train(trains)

    def load():
        if wrapper == "zero":
            ours.load_state_dict(copy.deepcopy(checkpoint))
        else:
            set_optimizer_state_dict(model, ours, copy.deepcopy(checkpoint), options=options)

    load()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=f"other mode.*'train_mode' to {trains}"):
            inner.train()
    for group in checkpoint["param_groups"]:
        group["train_mode"] = trains
    load()
    inner.train()
    inner.eval()
    with torch.no_grad():
        assert_close(model(inputs), expected, rtol=1e-12, atol=1e-12)


def sharded_then_whole():
    """The average was saved, and then the optimizer in train mode."""
    (model, ours), (single, resumed) = (schedule_free_pair(w, network()) for w in ("fsdp2", None))
    options = StateDictOptions(full_state_dict=True)
    ours.train()
    fit([model], [ours])
    ours.eval()
    single.load_state_dict({key: whole(value) for key, value in model.state_dict().items()})
    ours.train()
    set_optimizer_state_dict(
        single, resumed, get_optimizer_state_dict(model, ours, options=options)
    )
    resumed.train()
    assert_close(
        list(single.parameters()), list(map(whole, model.parameters())), rtol=0, atol=1e-12
    )


def test_schedule_free_finds_the_mode_of_weights_that_were_sharded():
    two_ranks().run(sharded_then_whole)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2", "zero"])
def test_schedule_free_refuses_a_model_saved_in_the_other_mode(wrapper, trains):
    two_ranks().run(saved_in_different_modes, wrapper, trains)


def zero_resumes(name):
    single, cls = network(), getattr(fused_optim, name)
    model = copy.deepcopy(single)
    first, second = (
        ZeroRedundancyOptimizer(model.parameters(), cls, lr=0.5, norm_group=dist.group.WORLD)
        for _ in range(2)
    )
    oracle = cls(single.parameters(), lr=0.5)
    fit([model, single], [first, oracle])
    for rank in range(2):
        first.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            checkpoint = copy.deepcopy(first.state_dict())
    second.load_state_dict(checkpoint)
    fit([model, single], [second, oracle])
    assert_close(list(model.parameters()), list(single.parameters()), rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("name", ["Prodigy", "Adan"])
def test_zero_resumes(name):
    two_ranks().run(zero_resumes, name)


def split_rows():
    param = nn.Parameter(
        distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (2,)), [Shard(1)])
    )
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="rows are split between ranks"):
        fused_optim.RowwiseAdagrad([param]).step()
    assert (whole(param) == 1).all()


def test_rowwise_adagrad_refuses_split_rows():
    two_ranks().run(split_rows)
