"""int8 state under FSDP2 and tensor parallelism, and through distributed checkpoints."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import fused_optim
from copies import reopened
from formats import INT8
from helpers import assert_identical, clones, make_params, params_of, train
from ranks import Ranks, two_ranks, whole

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.xdist_group("ranks"),
]
FULL = StateDictOptions(full_state_dict=True)
# Uneven on two ranks and on three, with empty shards, a convolution, and two that stay wider.
SHAPES = [(7, 48), (1, 48), (5, 48, 3, 3), (5, 12), (16,)]


def built(how, cls=fused_optim.AdamW, **options):
    torch.manual_seed(0)
    shapes = SHAPES[:3] if how == "columns" else SHAPES
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    if how != "plain":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if how == "FSDP2":
        model = nn.Sequential(model)
        fully_shard(model, mesh=mesh)
    elif how == "columns":
        model = nn.Sequential(
            nn.ParameterList(distribute_tensor(p, mesh, [Shard(1)]) for p in model)
        )
    else:
        model = nn.Sequential(model)
    return model, cls(model.parameters(), lr=0.01, **INT8 | options)


def advance(optimizer, seed, steps=2):
    torch.manual_seed(seed)
    for _ in range(steps):
        for param in params_of(optimizer):
            grad = torch.randn(param.shape)
            is_shard = isinstance(param, DTensor)
            param.grad = (
                distribute_tensor(grad, param.device_mesh, param.placements) if is_shard else grad
            )
        optimizer.step()
    optimizer.zero_grad()


def gathered(optimizer):
    return [
        {key: whole(value).clone() for key, value in {"param": p, **optimizer.state[p]}.items()}
        for p in params_of(optimizer)
    ]


def save(how, folder):
    model, optimizer = built(how)
    advance(optimizer, seed=1)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "sharded")
    expected, full = gathered(optimizer), get_optimizer_state_dict(model, optimizer, options=FULL)
    assert [each["exp_avg"].dtype for each in expected[:3]] == [torch.int8] * 3
    values = optimizer.torch_state_dict()["state"][0]["exp_avg_sq"].full_tensor()
    if dist.get_rank() == 0:
        torch.save({"expected": expected, "full": full, "values": values}, folder / "whole.pt")
    dist.barrier()


def resume(how, folder):
    saved = torch.load(folder / "whole.pt")
    model, optimizer = built(how)
    count = len(saved["expected"])
    if how == "plain" and count < len(SHAPES):
        model[0] = model[0][:count]
        optimizer = fused_optim.AdamW(model.parameters(), **INT8)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder / "sharded")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_identical(gathered(optimizer), saved["expected"])
    advance(optimizer, seed=2)
    first = gathered(optimizer)

    # The same from the gathered checkpoint.
    dcp.load({"model": weights}, checkpoint_id=folder / "sharded")
    set_optimizer_state_dict(model, optimizer, saved["full"], options=FULL)
    assert_identical(gathered(optimizer), saved["expected"])
    assert_identical(whole(optimizer.torch_state_dict()["state"][0]["exp_avg_sq"]), saved["values"])
    advance(optimizer, seed=2)
    assert_identical(gathered(optimizer), first)

    _, exact = built("plain", state_dtype="float32")
    del exact.param_groups[0]["params"][count:]
    advance(exact, seed=1)
    advance(exact, seed=2)
    for ours, param in zip(first, params_of(exact), strict=True):
        torch.testing.assert_close(ours["param"], param.detach(), rtol=0, atol=0.005)


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    yield (ranks := Ranks(3, tmp_path_factory.mktemp("ranks")))
    ranks.close()


@pytest.mark.parametrize("how", ["FSDP2", "columns"])
def test_saved_on_two_ranks_and_resumed_on_one_and_three(how, three_ranks, tmp_path):
    two_ranks().run(save, how, tmp_path)
    resume("plain", tmp_path)
    three_ranks.run(resume, how, tmp_path)


def columns_cut_blocks(folder):
    param = distribute_tensor(torch.zeros(32, 24), init_device_mesh("cpu", (2,)), [Shard(1)])
    model = nn.ParameterList([param])
    optimizer = fused_optim.Adam(model.parameters(), **INT8)
    advance(optimizer, seed=1)
    assert optimizer.state[model[0]]["exp_avg"].dtype == torch.bfloat16
    dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    with pytest.raises(ValueError, match="was saved as int8, and its codes were not read"):
        set_optimizer_state_dict(model, optimizer, state)


def test_shards_that_cut_blocks_keep_wider_state_and_refuse_codes(tmp_path):
    model = nn.ParameterList([torch.zeros(32, 24)])
    train(optimizer := fused_optim.Adam(model.parameters(), **INT8))
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    two_ranks().run(columns_cut_blocks, tmp_path)


@pytest.mark.parametrize("cls", [fused_optim.AdamW, fused_optim.Lion, fused_optim.Adagrad])
def test_wider_state_is_not_read_from_codes(cls, tmp_path):
    model, optimizer = built("plain", cls)
    advance(optimizer, seed=1)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    model, wider = built("plain", cls, state_dtype=None)
    dcp.load(state := get_optimizer_state_dict(model, wider), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match='Resume with state_dtype="int8"'):
        set_optimizer_state_dict(model, wider, state)


@pytest.mark.parametrize("flatten", [False, True])
def test_torch_does_not_step_on_a_distributed_checkpoint_of_codes(flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = built("plain")
    advance(optimizer, seed=1)
    dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)
    theirs = torch.optim.AdamW(model.parameters())
    dcp.load(
        state := get_optimizer_state_dict(model, theirs, options=options), checkpoint_id=tmp_path
    )
    set_optimizer_state_dict(model, theirs, state, options=options)
    with pytest.raises(AttributeError, match="'int' object"):
        advance(theirs, seed=2)


def flattened(folder):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    (model, saved), (other, resumed) = built("FSDP2"), built("FSDP2")
    advance(saved, seed=1)
    dcp.save(get_optimizer_state_dict(model, saved, options=options), checkpoint_id=folder)
    dcp.load(
        state := get_optimizer_state_dict(other, resumed, options=options), checkpoint_id=folder
    )
    set_optimizer_state_dict(other, resumed, state, options=options)
    other.load_state_dict(model.state_dict())
    assert_identical(gathered(resumed), gathered(saved))


def test_flattened(tmp_path):
    two_ranks().run(flattened, tmp_path)


def from_a_whole_checkpoint(how):
    """Each rank must have what one process has after `load_state_dict`."""
    for saved_as, loaded_as, broadcast in [
        ("int8", "int8", True),
        ("float32", "int8", True),
        ("float32", "int8", False),
        ("int8", "float32", False),
    ]:
        model, saved = built("plain", state_dtype=saved_as)
        advance(saved, seed=1)
        _, expected = built("plain", state_dtype=loaded_as)
        expected.load_state_dict(reopened(saved.state_dict()))
        full = reopened(get_optimizer_state_dict(model, saved, options=FULL))
        model, resumed = built(how, state_dtype=loaded_as)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        given = {} if broadcast and dist.get_rank() else full
        set_optimizer_state_dict(model, resumed, given, options=options)
        ours, theirs = (each.torch_state_dict()["state"] for each in (resumed, expected))
        # Shards are rounded to int8 with other noise, by one step of three bits at most.
        is_recoded = how == "FSDP2" and saved_as == "float32"
        limits = {"rtol": 0.13, "atol": 1e-4} if is_recoded else {"rtol": 0, "atol": 0}
        for index, state in theirs.items():
            for key, value in state.items():
                torch.testing.assert_close(whole(ours[index][key]), value, **limits)
        advance(resumed, seed=2)


@pytest.mark.parametrize("how", ["plain", "FSDP2"])
def test_whole_checkpoints_cross_dtypes_and_reach_every_rank(how):
    two_ranks().run(from_a_whole_checkpoint, how)


def under_zero():
    params = make_params(shapes=SHAPES)
    unbroken = ZeroRedundancyOptimizer(params, fused_optim.AdamW, **INT8)
    train(unbroken, steps=2)
    for rank in range(2):
        unbroken.consolidate_state_dict(to=rank)
        if dist.get_rank() == rank:
            checkpoint = reopened(unbroken.state_dict())
    resumed = ZeroRedundancyOptimizer(clones(params), fused_optim.AdamW, **INT8)
    resumed.load_state_dict(reopened(checkpoint))
    alone = fused_optim.AdamW(clones(params))
    alone.load_state_dict(checkpoint)
    train(unbroken, resumed, alone, steps=2)
    assert_identical(params_of(resumed), params)
    assert_identical(params_of(alone), params)


def test_zero_resumes_exactly():
    two_ranks().run(under_zero)
