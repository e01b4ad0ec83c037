"""What a group or the whole model shares, when ranks hold different parameters."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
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


def schedule_free_under(wrapper):
    single, cls = network(), fused_optim.ScheduleFreeAdamW
    model = copy.deepcopy(single)
    if wrapper == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    elif wrapper == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    if wrapper == "zero":
        ours = ZeroRedundancyOptimizer(model.parameters(), cls, lr=0.05, warmup_steps=3)
    else:
        ours = cls(model.parameters(), lr=0.05, warmup_steps=3)
    oracle = cls(single.parameters(), lr=0.05, warmup_steps=3)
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
