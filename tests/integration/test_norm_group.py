"""Ranks that hold different parts of a model get the norm of all of it, or an error."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import fused_optim
from helpers import assert_identical, make_params, set_grads
from ranks import Ranks, two_ranks
from setups import fsdp1

pytestmark = pytest.mark.xdist_group("ranks")

PARTIAL = "max_grad_norm cannot be used .* without a norm_group"


def with_gradient(*values, mesh=None, placements=()):
    """A parameter of zeros, after whose step with `clipping` it is minus the unit gradient."""
    tensors = [torch.zeros(len(values)), torch.tensor(values, dtype=torch.float32)]
    if mesh is not None:
        tensors = [
            distribute_tensor(each, mesh, placements, src_data_rank=None) for each in tensors
        ]
    param = nn.Parameter(tensors[0])
    param.grad = tensors[1]
    return param


def clipping(params, **options):
    return fused_optim.SGD(params, lr=1, max_grad_norm=1.0, **options)


def norm_of_step(params, group=None):
    optimizer = clipping(params, norm_group=group)
    optimizer.step()
    return pytest.approx(optimizer.grad_norm.item())


def two_stages():
    own = 3 + dist.get_rank()
    optimizer = clipping([param := with_gradient(own)], norm_group=dist.group.WORLD)
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert param.item() == pytest.approx(-own / 5)
    assert "norm_group" not in repr(optimizer.state_dict())

    copied, unpickled = copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
    for each in (copied, unpickled):
        each.param_groups[0]["params"][0].grad = torch.tensor([2.0 * own])
    with pytest.raises(RuntimeError, match="has lost its norm_group"):
        unpickled.step()
    unpickled.norm_group = init_device_mesh("cpu", (2,))
    for each in (copied, unpickled):
        each.step()
        assert each.grad_norm == 10


def a_stage_without_gradients():
    param = with_gradient(3.0)
    optimizer = clipping([param], norm_group=dist.group.WORLD)
    for idle in (1, 0):
        param.grad = None if dist.get_rank() == idle else torch.tensor([3.0])
        optimizer.step()
        assert optimizer.grad_norm == 3
    assert param.item() == pytest.approx(-1)


def one_stages_nan_skips_both():
    param = with_gradient(torch.nan if dist.get_rank() else 1.0)
    fused_optim.SGD([param], skip_nonfinite=True, norm_group=dist.group.WORLD).step()
    assert param.item() == 0


def stages_match_one_process():
    options = {"accumulation_steps": 2, "skip_nonfinite": True, "ema_decay": 0.5}
    for rule in (fused_optim.AdamW, fused_optim.LAMB, fused_optim.Adafactor, fused_optim.Muon):
        single = make_params(dtype=torch.float64, shapes=[(3, 4), (5, 2), (2, 2)])
        both = copy.deepcopy(single)
        ours = rule(
            both[dist.get_rank() :: 2], max_grad_norm=1.0, norm_group=dist.group.WORLD, **options
        )
        oracle = rule(single, max_grad_norm=1.0, **options)
        for call in range(6):
            set_grads(single, both)
            if call == 2:
                single[1].grad[0, 0] = both[1].grad[0, 0] = torch.inf
            ours.step()
            oracle.step()
        assert_close(both[dist.get_rank() :: 2], single[dist.get_rank() :: 2])
        assert_close(ours.grad_norm, oracle.grad_norm)


def stages_on_meshes():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))
    params = [with_gradient(3.0 + dist.get_rank(), mesh=mesh["data"], placements=[Shard(0)])]
    with pytest.raises(ValueError, match=PARTIAL):
        clipping(params)
    assert norm_of_step(params, mesh["stage"]) == 5
    assert norm_of_step(params, dist.new_subgroups(1)[0]) == 3 + dist.get_rank()

    optimizer = fused_optim.SGD(params)
    optimizer.step()
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match=PARTIAL):
        optimizer.step()

    optimizer = clipping([with_gradient(1.0)])
    optimizer.step()
    with pytest.raises(ValueError, match=PARTIAL):
        optimizer.add_param_group({"params": params})
    assert len(optimizer.param_groups) == 1


def a_rank_outside_a_mesh():
    first, both = DeviceMesh("cpu", [0]), init_device_mesh("cpu", (2,))
    for rule in ("SGD", "AdamW", "LAMB", "NovoGrad", "Muon", "Adafactor"):
        single = make_params(shapes=[(3, 4), (4, 2)])
        placed = [
            (first, [Replicate() if rule == "Adafactor" else Shard(0)]),
            (both, [Replicate()]),
        ]
        spread = [
            nn.Parameter(distribute_tensor(param.detach().clone(), *where, src_data_rank=None))
            for param, where in zip(single, placed, strict=True)
        ]
        make = getattr(fused_optim, rule)
        ours = make(spread, max_grad_norm=1.0, norm_group=dist.group.WORLD)
        oracle = make(single, max_grad_norm=1.0)
        for _ in range(2):
            set_grads(single)
            for param, twin, where in zip(spread, single, placed, strict=True):
                param.grad = distribute_tensor(twin.grad, *where, src_data_rank=None)
            ours.step()
            oracle.step()
        assert_close(ours.grad_norm, oracle.grad_norm)
        held = slice(dist.get_rank(), None)
        assert_close([param.to_local() for param in spread[held]], single[held])
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match=PARTIAL):
            clipping(spread)


def a_group_that_overlaps_a_mesh():
    mesh = init_device_mesh("cpu", (2,))
    params = [
        with_gradient(1.0, 2.0, mesh=mesh, placements=[Shard(0)]),
        with_gradient(2.0, mesh=mesh, placements=[Replicate()]),
    ]
    assert norm_of_step(params, dist.group.WORLD) == 3
    with pytest.raises(ValueError, match=r"not known whether .*\['params'\]\[2\]"):
        clipping([*params, with_gradient(4.0)], norm_group=dist.group.WORLD)


def replicas_count_once():
    for wrap in (
        nn.parallel.DistributedDataParallel,
        lambda model: fsdp1(model, sharding_strategy=ShardingStrategy.NO_SHARD),
    ):
        model = wrap(nn.Linear(2, 1, bias=False))
        model(torch.tensor([3.0, 4.0])).sum().backward()
        assert norm_of_step(model.parameters(), dist.group.WORLD) == 5
        assert norm_of_step(model.parameters()) == 5


def a_weight_that_stages_share():
    params = [with_gradient(2.0), with_gradient(1.0 + dist.get_rank())]
    params[0].shared = dist.get_rank() == 1
    assert norm_of_step(params, dist.group.WORLD) == 3


def marked_slices():
    piece, replica = with_gradient(1.0 + dist.get_rank()), with_gradient(2.0)
    piece.tensor_model_parallel = True
    with pytest.raises(ValueError, match=PARTIAL):
        clipping([piece, replica])
    assert norm_of_step([piece, replica], dist.group.WORLD) == 3
    with pytest.raises(RuntimeError, match=r"needs whole tensors.*tensor-parallel slice"):
        fused_optim.NovoGrad([piece])


def marks_under_ddp_alone():
    """Transformer Engine's layers have them whether or not they are split."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False))
    model.module.weight.tensor_model_parallel = True
    model(torch.tensor([3.0, 4.0])).sum().backward()
    (optimizer := fused_optim.LAMB(model.parameters())).step()
    assert optimizer.grad_norm == 5


def zero_with_an_idle_rank_and_a_later_group():
    params = [with_gradient(3.0), with_gradient(4.0)]
    options = {"lr": 1, "max_grad_norm": 1.0}
    with pytest.raises(ValueError, match=PARTIAL):
        ZeroRedundancyOptimizer(
            params, fused_optim.SGD, norm_group=dist.new_subgroups(1)[0], **options
        )
    zero = ZeroRedundancyOptimizer(
        params[:1], fused_optim.SGD, norm_group=dist.group.WORLD, **options
    )
    zero.step()
    assert zero.optim.grad_norm == 3
    zero.add_param_group({"params": params[1:]})
    zero.step()
    assert_close(torch.cat(params), torch.tensor([-1.6, -0.8]))
    zero.consolidate_state_dict()
    if dist.get_rank() == 0:
        assert "norm_group" not in repr(zero.state_dict())


def bad_groups():
    params, first = [with_gradient(1.0)], dist.new_group([0])
    for group in ["world", init_device_mesh("cpu", (2, 1)), *[first] * dist.get_rank()]:
        with pytest.raises(TypeError, match="norm_group must be a process group"):
            clipping(params, norm_group=group)
    with pytest.raises(ValueError, match="norm_group applies to the whole optimizer"):
        clipping([{"params": params, "norm_group": dist.group.WORLD}])


def clip_grad_norm_refuses_flat_shards():
    model = fsdp1(nn.Linear(3, 2), use_orig_params=True)
    model(torch.ones(3)).sum().backward()
    before = [copy.deepcopy(param.grad) for param in model.parameters()]
    with pytest.raises(RuntimeError, match="Call the wrapper's clip_grad_norm_"):
        fused_optim.clip_grad_norm_(model.parameters(), 1.0)
    assert_identical([param.grad for param in model.parameters()], before)


@pytest.mark.parametrize(
    "check",
    [
        two_stages,
        a_stage_without_gradients,
        one_stages_nan_skips_both,
        stages_match_one_process,
        stages_on_meshes,
        a_rank_outside_a_mesh,
        a_group_that_overlaps_a_mesh,
        replicas_count_once,
        a_weight_that_stages_share,
        marked_slices,
        marks_under_ddp_alone,
        zero_with_an_idle_rank_and_a_later_group,
        bad_groups,
        clip_grad_norm_refuses_flat_shards,
    ],
    ids=lambda check: check.__name__,
)
def test_on_two_ranks(check):
    two_ranks().run(check)


def sharded_stages():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    values = [(1.0, 2.0), (2.0, 4.0)][mesh.get_local_rank("stage")]
    params = [with_gradient(*values, mesh=mesh["data"], placements=[Shard(0)])]
    for group in (mesh["stage"], dist.group.WORLD):
        assert norm_of_step(params, group) == 5
    assert norm_of_step([*params, with_gradient(10.0)], mesh["stage"]) == 15


def hybrid_shards():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    groups = (mesh.get_group("shards"), mesh.get_group("copies"))
    layer = nn.Linear(2, 1, bias=False)
    model = fsdp1(layer, process_group=groups, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    model(torch.tensor([3.0, 4.0])).sum().backward()
    for group in (groups[0], dist.group.WORLD):
        assert norm_of_step(model.parameters(), group) == 5
    with pytest.raises(ValueError, match=PARTIAL):
        clipping(model.parameters(), norm_group=groups[1])


def megatron_stages_and_slices():
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes

    parallel_state.initialize_model_parallel(2, 2)
    piece, replica = with_gradient(2.0), with_gradient(1.0)
    set_tensor_model_parallel_attributes(piece, True, 0, 1)
    for group in (None, parallel_state.get_tensor_model_parallel_group()):
        with pytest.raises(ValueError, match=PARTIAL):
            clipping([piece, replica], norm_group=group)
    assert norm_of_step([piece, replica], parallel_state.get_model_parallel_group()) == 18**0.5

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel()
    assert norm_of_step([piece, replica]) == 5**0.5

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    with pytest.raises(ValueError, match="expert parallelism"):
        clipping([piece, replica])


@pytest.mark.slow
@pytest.mark.parametrize("check", [sharded_stages, hybrid_shards, megatron_stages_and_slices])
def test_on_four_ranks(check, tmp_path):
    four = Ranks(4, tmp_path)
    try:
        four.run(check)
    finally:
        four.close()
