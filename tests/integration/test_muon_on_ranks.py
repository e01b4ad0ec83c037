"""Muon on shards gives the result of one process, and each rank does its share of the products."""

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
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import fused_optim
from composed import ALL
from helpers import make_params, set_grads
from orthogonal import Products
from ranks import Ranks, two_ranks, whole

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def ranks(request, tmp_path_factory):
    pool = two_ranks() if request.param == 2 else Ranks(4, tmp_path_factory.mktemp("ranks"))
    yield pool
    if request.param == 4:
        pool.close()


def compare(shapes, placements, options, mesh_shape=None, calls=2):
    """Gives the products of this rank's last call, and those of one process."""
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),))
    single = make_params(dtype=torch.float64, shapes=shapes)
    spread = [nn.Parameter(distribute_tensor(p.detach().clone(), mesh, placements)) for p in single]
    optimizers = [fused_optim.Muon(each, lr=0.1, **options) for each in (spread, single)]
    for _ in range(calls):
        set_grads(single)
        for param, twin in zip(spread, single, strict=True):
            param.grad = distribute_tensor(twin.grad, mesh, placements, src_data_rank=None)
        counts = [Products(), Products()]
        for optimizer, count in zip(optimizers, counts, strict=True):
            with count:
                optimizer.step()
    for param, twin in zip(spread, single, strict=True):
        expected = distribute_tensor(twin.detach(), mesh, placements, src_data_rank=None)
        assert_close(param.to_local(), expected.to_local(), rtol=0, atol=1e-10)
    return counts


def shares_the_work():
    size = dist.get_world_size()
    ours, alone = compare([(12, 30)] * 8 + [(30, 12)] * 4, [Shard(0)], {})
    assert ours.multiplications == alone.multiplications / size
    assert ours.exchanges == 4  # there and back, for each shape
    # One matrix of each shape: the ranks take turns.
    ours, alone = compare([(12, 30 + i) for i in range(8)], [Shard(0)], {})
    assert ours.multiplications == pytest.approx(alone.multiplications / size, rel=0.1)
    ours, alone = compare([(8, 6, 20)] * 2, [Shard(0)], {"matrices": "stacked", "row_beta": 0.9})
    assert (ours.multiplications, ours.exchanges) == (alone.multiplications / size, 0)


def test_each_rank_does_its_share(ranks):
    ranks.run(shares_the_work)


def uneven_forms():
    stacked, flattened = {"matrices": "stacked"}, {"matrices": "flattened"}
    rows = {"row_beta": 0.9}
    compare([(7, 9), (1, 9), (7, 9), (7, 9)], [Shard(0)], rows | ALL, calls=7)
    compare([(7, 9), (9, 1), (7, 9)], [Shard(1)], {})
    compare([(9, 6)] * 3, [Shard(0)], rows | {"row_splits": (5, 3, 1)})
    compare([(3, 6, 5), (1, 6, 5)], [Shard(0)], stacked | rows | ALL, calls=4)
    compare([(3, 7, 5)] * 2, [Shard(1)], stacked | rows)
    compare([(5, 3, 2, 2)] * 2, [Shard(0)], flattened | rows)
    compare([(5, 3, 2, 2)], [Shard(1)], flattened)
    # As transformers shards a fused gate and up: each rank has a piece of both.
    compare([(16, 6)] * 3, [_StridedShard(0, split_factor=2)], rows | {"row_splits": 2})
    with pytest.raises(ValueError, match="row_beta needs whole rows"):
        compare([(6, 6)], [Shard(1)], rows)
    if dist.get_world_size() == 4:
        for placements in ([Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(0)]):
            compare([(9, 7)] * 5 + [(7, 9)] * 3, placements, {}, (2, 2))
        compare([(3, 9, 7)] * 3, [Shard(0), Shard(1)], stacked | rows, (2, 2))


def test_uneven_shards_in_every_form(ranks):
    ranks.run(uneven_forms)


def trains_under_fsdp2():
    def build():
        torch.manual_seed(0)
        layers = [nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 3)]
        return nn.Sequential(nn.Embedding(11, 8), *layers).double()

    def optimizer_for(model):
        splits = {"1.weight": (8, 4)}
        rows = {"row_beta": 0.9} if dist.get_world_size() == 2 else {}
        return fused_optim.MuonAdamW(model, 0.02, max_grad_norm=0.1, row_splits=splits, **rows)

    single, sharded = build(), build()
    if dist.get_world_size() == 4:  # with tensor parallelism, whose rows FSDP2 cuts again
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(
            sharded, mesh["tensor"], {"1": ColwiseParallel(), "3": RowwiseParallel()}
        )
        fully_shard(sharded, mesh=mesh["data"])
    else:
        fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
    optimizers = [optimizer_for(single), optimizer_for(sharded)]
    for step, batch in enumerate(torch.randint(11, (4, 6))):
        if step == 2:
            options = StateDictOptions(full_state_dict=True)
            saved = get_optimizer_state_dict(sharded, optimizers[1], options=options)
            optimizers[1] = optimizer_for(sharded)
            set_optimizer_state_dict(sharded, optimizers[1], saved, options=options)
        for model, optimizer in zip((single, sharded), optimizers, strict=True):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(
        [*map(whole, sharded.parameters())], [*map(whole, single.parameters())], rtol=0, atol=1e-9
    )


def test_a_whole_model_under_fsdp2(ranks):
    ranks.run(trains_under_fsdp2)
