"""Several ranks give the result of one process. Each rank also runs that process, as its oracle."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import fused_optim
import fused_optim.apex
from cases import ONE_EACH, Case
from composed import ALL
from fused_optim import _distributed
from helpers import assert_identical, make_params, set_grads
from ranks import Ranks, place, two_ranks, whole

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def two():
    return two_ranks()


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    """NCCL needs a GPU for each rank."""
    if request.param == "gloo":
        yield request.getfixturevalue("two")
        return
    ranks = Ranks(min(2, torch.cuda.device_count()), tmp_path_factory.mktemp("ranks"), "nccl")
    yield ranks
    ranks.close()


def like(value, param):
    return (
        distribute_tensor(value, param.device_mesh, param.placements)
        if isinstance(param, DTensor)
        else value.clone()
    )


def dtensors_match(case, stages, mesh_shape=None):
    """Uneven and empty shards, a replica and a plain tensor."""
    mesh = init_device_mesh(place(), mesh_shape or (dist.get_world_size(),))
    single = make_params(place(), torch.float64, [(7, 6), (1, 9), (6, 5), (4, 4), (3, 8)])
    if case.name == "Adafactor":
        placements = [[Replicate()]] * 4
    elif case.name == "RowwiseAdagrad":
        placements = [[Shard(0)]] * 3 + [[Replicate()]]
    elif mesh.ndim == 1:
        placements = [[Shard(0)], [Shard(0)], [Shard(1)], [Replicate()]]
    else:
        placements = [
            [Replicate(), Shard(0)],
            [Shard(0), Replicate()],
            [Shard(0), Shard(1)],
            [Replicate(), Replicate()],
        ]
    spread = [
        nn.Parameter(distribute_tensor(param.detach().clone(), mesh, placed))
        for param, placed in zip(single, placements, strict=False)
    ]
    spread.append(nn.Parameter(single[-1].detach().clone()))
    ours, oracle = case.ours(spread, **stages), case.ours(single, **stages)
    for index in range(9):
        set_grads(single)
        if stages and index == 4:
            single[0].grad[-1, -1] = torch.nan  # only the last rank sees it
        for param, twin in zip(spread, single, strict=True):
            param.grad = like(twin.grad, param)
        if mesh.ndim == 1:  # as sequence parallelism leaves it
            spread[3].grad = DTensor.from_local(single[3].grad / mesh.size(), mesh, [Partial()])
        ours.step()
        oracle.step()
    limit = 2e-4 if case.name == "Muon" else 1e-9
    assert_close(
        [whole(param) for param in spread],
        [twin.detach() for twin in single],
        rtol=limit,
        atol=limit,
    )
    assert_close(ours.grad_norm, oracle.grad_norm)
    assert spread[0]._version > 0
    assert all(
        isinstance(value, DTensor) == (value.dim() > 0) for value in ours.state[spread[0]].values()
    )


CASES = [*ONE_EACH, Case("Muon"), Case("LAMB"), Case("NovoGrad", {"norm_type": 0})]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_dtensors(case, ranks):
    ranks.run(dtensors_match, case, {})
    ranks.run(dtensors_match, case, ALL)


@pytest.mark.slow
def test_two_dimensional_mesh(tmp_path):
    four = Ranks(4, tmp_path)
    try:
        for name in ("AdamW", "LAMB", "Muon"):
            four.run(dtensors_match, Case(name), ALL, (2, 2))
    finally:
        four.close()


def gradient_dropped_while_shards_are_described():
    """Python code runs in the middle of such a step, and so may any other thread."""
    plain = nn.Parameter(torch.zeros(100_000))
    mesh = init_device_mesh("cpu", (2,))
    spread = nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Shard(0)]))
    spread.grad = torch.zeros_like(spread)
    optimizer = fused_optim.SGD([spread, plain], lr=1, max_grad_norm=1e9)
    plain.grad = torch.zeros_like(plain)
    optimizer.step()
    plain.grad, describe, litter = torch.ones_like(plain), _distributed.Shards.__init__, []

    def drop(*arguments):
        plain.grad = None
        litter.extend(torch.full_like(plain, 7) for _ in range(4))  # takes any memory just freed
        describe(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_distributed.Shards, "__init__", drop)
        optimizer.step()
    assert litter
    assert (plain == -1).all()


def test_gradient_dropped_during_a_step_with_dtensors(two):
    two.run(gradient_dropped_while_shards_are_described)


def refusals():
    param = nn.Parameter(
        distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
    )
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="Adafactor cannot step a sharded"):
        fused_optim.Adafactor([param]).step()
    assert (whole(param) == 1).all()
    zero = ZeroRedundancyOptimizer(params := make_params(), fused_optim.SGD, lr=1)
    zero.load_state_dict(fused_optim.SGD(params, max_grad_norm=1.0).state_dict())
    set_grads(params)
    with pytest.raises(ValueError, match="cannot be used inside ZeroRedundancyOptimizer"):
        zero.step()


def test_what_cannot_be_right_is_refused(two):
    two.run(refusals)


def make_model(dtype=torch.float64):
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).to(dtype)


def sharded(model):
    fully_shard(model, mesh=init_device_mesh(place(), (dist.get_world_size(),)))
    return model


def data_parallel_matches(kind):
    single = make_model().to(place())
    options = {"lr": 0.05, "eps": 0.01} | ({} if kind == "zero" else {"max_grad_norm": 0.1})
    model = (sharded if kind == "fsdp" else nn.parallel.DistributedDataParallel)(
        copy.deepcopy(single)
    )

    def make():
        if kind == "zero":
            groups = [
                {"params": list(model.parameters())[:3]},
                {"params": list(model.parameters())[3:]},
            ]
            return ZeroRedundancyOptimizer(groups, fused_optim.AdamW, **options)
        return fused_optim.AdamW(model.parameters(), **options)

    ours, oracle = make(), torch.optim.AdamW(single.parameters(), lr=0.05, eps=0.01)
    batches = torch.randn(6, dist.get_world_size(), 4, 5, dtype=torch.float64).to(place())
    for index, batch in enumerate(batches):
        model(batch[dist.get_rank()]).square().mean().backward()
        single(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(single.parameters(), 0.1)
        if kind == "zero":
            fused_optim.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in (ours, oracle):
            optimizer.step()
            optimizer.zero_grad()
        if kind == "zero" and index == 2:
            ours.consolidate_state_dict()
            checkpoint = [ours.state_dict() if dist.get_rank() == 0 else None]
            dist.broadcast_object_list(checkpoint)
            (ours := make()).load_state_dict(checkpoint[0])
    assert_close(
        [whole(param) for param in model.parameters()],
        [whole(param) for param in single.parameters()],
    )


@pytest.mark.parametrize("kind", ["ddp", "zero", "fsdp"])
def test_data_parallel(kind, ranks):
    ranks.run(data_parallel_matches, kind)


def evaluation_sees_the_averages_and_leaves_no_trace():
    model, inputs = make_model(), torch.randn(4, 5, dtype=torch.float64)
    fully_shard(model[0], mesh=init_device_mesh("cpu", (2,)))
    optimizer = fused_optim.SGD(sharded(model).parameters(), lr=0.1, ema_decay=1.0)
    outputs = []
    for _ in range(2):
        model(inputs).sum().backward()
        optimizer.step()
        with torch.no_grad():
            outputs.append(model(inputs))
        model.reshard()
    with torch.no_grad():
        model(inputs)
        with optimizer.ema_weights():
            assert_identical(model(inputs), outputs[0])
        assert_identical(model(inputs), outputs[1])


def test_ema_weights_under_fsdp(two):
    two.run(evaluation_sees_the_averages_and_leaves_no_trace)


def a_count_in_groups_advances_once_for_each_pass():
    model = make_model()
    fully_shard(model[2], mesh=init_device_mesh("cpu", (2,)))
    optimizer = fused_optim.apex.FusedAdam(sharded(model).parameters())
    with fused_optim.step_in_backward(optimizer):
        for _ in range(3):
            model(torch.ones(5, dtype=torch.float64)).sum().backward()
    assert optimizer.param_groups[0]["step"] == 3


def test_step_in_backward_under_fsdp(two):
    two.run(a_count_in_groups_advances_once_for_each_pass)


OPTIONS = {"lr": 0.01, "master_weights": True, "accumulation_steps": 3, "ema_decay": 0.5}


def feed(model, optimizer, calls):
    for call in calls:
        generator = torch.Generator().manual_seed(call)
        for param in model.parameters():
            param.grad = like(torch.randn(param.shape, generator=generator).to(param.dtype), param)
        optimizer.step()


def save_sharded(cls, folder):
    model = sharded(make_model(torch.bfloat16))
    optimizer = cls(model.parameters(), **OPTIONS)
    feed(model, optimizer, range(7))
    assert all(isinstance(optimizer.master_weight(param), DTensor) for param in model.parameters())
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
        checkpoint_id=folder,
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("cls", [fused_optim.AdamW, fused_optim.Adagrad])
def test_saved_on_two_ranks_and_resumed_on_one(cls, two, tmp_path):
    two.run(save_sharded, cls, tmp_path)
    unbroken, resumed = (make_model(torch.bfloat16) for _ in range(2))
    first, second = (cls(model.parameters(), **OPTIONS) for model in (unbroken, resumed))
    checkpoint = dict(zip(("model", "optimizer"), get_state_dict(resumed, second), strict=True))
    dcp.load(checkpoint, checkpoint_id=tmp_path)
    set_state_dict(
        resumed,
        second,
        model_state_dict=checkpoint["model"],
        optim_state_dict=checkpoint["optimizer"],
    )
    feed(unbroken, first, range(12))
    feed(resumed, second, range(7, 12))
    assert_identical(resumed.state_dict(), unbroken.state_dict())
    assert_identical(second.state_dict()["state"], first.state_dict()["state"])
