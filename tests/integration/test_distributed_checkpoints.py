"""torch.distributed.checkpoint's step that makes state, and master bits through every gather."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import fused_optim
import fused_optim.apex
from cases import ONE_EACH, Case
from composed import ALL
from fused_optim._dtensors import local, viewed_as
from helpers import assert_identical, assert_matches, params_of, set_grads, train
from ranks import two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MASTER = {"master_weights": True}
COUNTING = ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adafactor"]


def two_models():
    model = nn.Linear(5, 3, bias=False).double()
    return model, copy.deepcopy(model)


@pytest.mark.parametrize("stages", [{}, ALL], ids=["plain", "stages"])
@pytest.mark.parametrize(
    "case",
    [Case("Muon"), Case("NovoGrad"), Case("SGD", {"momentum": 0.9, "dampening": 0.5})]
    + [case for case in ONE_EACH if case.name not in COUNTING],
    ids=lambda case: case.name,
)
def test_asking_a_new_optimizer_for_its_state_changes_no_training(case, stages):
    models = two_models()
    asked, plain = (case.ours(model.parameters(), **stages) for model in models)
    assert get_optimizer_state_dict(models[0], asked)["state"]
    train(asked, plain, steps=7)
    assert_identical(params_of(asked), params_of(plain))


@pytest.mark.parametrize("name", COUNTING)
def test_rules_that_use_the_count_count_it_as_torch_does(name):
    models, case = two_models(), Case(name)
    pair = case.ours(models[0].parameters()), getattr(torch.optim, name)(models[1].parameters())
    for model, optimizer in zip(models, pair, strict=True):
        get_optimizer_state_dict(model, optimizer)
    train(*pair, steps=7)
    assert_matches(*pair, rtol=1e-6, atol=1e-6)


def test_warm_up_with_zero_gradients_is_a_real_call():
    optimizer = fused_optim.SGD(two_models()[0].parameters(), lr=0, accumulation_steps=2)
    train(optimizer, scale=0)
    assert [state["accumulated_calls"] for state in optimizer.state.values()] == [1]


def test_sparse_adam_makes_its_state():
    model = nn.Embedding(4, 2, sparse=True)
    state = get_optimizer_state_dict(model, fused_optim.SparseAdam(model.parameters()))["state"]
    assert state["weight"].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_master_bits_that_were_saved_as_int16(tmp_path):
    model = nn.Linear(40, 40).bfloat16()
    saved, resumed = (fused_optim.Adam(model.parameters(), master_weights=True) for _ in range(2))
    train(saved, steps=2)
    checkpoint = copy.deepcopy(get_optimizer_state_dict(model, saved))
    for state in checkpoint["state"].values():
        state["master_weight"] = state["master_weight"].view(torch.int16)
    dcp.save(checkpoint, checkpoint_id=tmp_path)
    model.zero_grad()
    dcp.load(loaded := get_optimizer_state_dict(model, resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, resumed, loaded)
    torch.testing.assert_close(
        resumed.master_weight(model.weight), saved.master_weight(model.weight), rtol=2**-16, atol=0
    )


def wrapped(how, options=MASTER):
    torch.manual_seed(0)
    model = nn.Linear(512, 257, bias=False).bfloat16()
    if how == "ZeRO":
        model.extra = nn.Parameter(model.weight.detach().clone())
        return model, ZeroRedundancyOptimizer(
            model.parameters(), fused_optim.AdamW, master_weights=True
        )
    if how.startswith("FSDP2"):
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    else:
        model = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params="orig" in how
        )
    return model, fused_optim.AdamW(model.parameters(), **options)


def master_bits(optimizer):
    states = getattr(optimizer, "optim", optimizer).state.values()
    return [local(state["master_weight"]).view(torch.int16) for state in states]


def every_bit_pattern_survives(how, folder):
    model, optimizer = wrapped(how)
    if how == "ZeRO":
        set_grads(list(model.parameters()))
    else:
        model(torch.ones(1, 512).bfloat16()).sum().backward()
    optimizer.step()
    for bits in master_bits(optimizer):
        bits.view(-1).copy_(torch.arange(bits.numel()))
        assert len(bits.unique()) == 2**16
    fresh, resumed = wrapped(how)
    if how == "ZeRO":
        optimizer.consolidate_state_dict(0)
        if torch.distributed.get_rank() == 0:
            torch.save(optimizer.state_dict(), folder / "zero.pt")
        torch.distributed.barrier()
        resumed.load_state_dict(torch.load(folder / "zero.pt"))
    elif how.endswith("full"):
        options = StateDictOptions(full_state_dict=True)
        checkpoint = get_optimizer_state_dict(model, optimizer, options=options)
        set_optimizer_state_dict(fresh, resumed, checkpoint, options=options)
    else:
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
        dcp.load(checkpoint := get_optimizer_state_dict(fresh, resumed), checkpoint_id=folder)
        set_optimizer_state_dict(fresh, resumed, checkpoint)
    assert_identical(master_bits(resumed), master_bits(optimizer))


def mixed_dtypes_come_back(options):
    (model, optimizer), (fresh, resumed) = (wrapped("FSDP1 orig", options) for _ in range(2))
    model(torch.randn(2, 512).bfloat16()).sum().backward()
    optimizer.step()
    set_optimizer_state_dict(fresh, resumed, get_optimizer_state_dict(model, optimizer))
    assert_identical(list(resumed.state.values()), list(optimizer.state.values()))


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    "how",
    [*(f"{a} {b}" for a in ("FSDP2", "FSDP1", "FSDP1 orig") for b in ("full", "sharded")), "ZeRO"],
)
def test_no_path_converts_master_bits(how, tmp_path):
    two_ranks().run(every_bit_pattern_survives, how, tmp_path)


@pytest.mark.xdist_group("ranks")
def test_fsdp1_gathers_an_fp32_average_beside_bf16_moments():
    two_ranks().run(mixed_dtypes_come_back, {"ema_decay": 0.5})


def format_1_opens_whole(folder):
    (model, optimizer), (fresh, resumed) = (wrapped("FSDP2") for _ in range(2))
    model(torch.randn(2, 512).bfloat16()).sum().backward()
    optimizer.step()
    checkpoint = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    for state in checkpoint["state"].values():
        state["master_weight"] = viewed_as(state["master_weight"], torch.int16)
    dcp.save(checkpoint, checkpoint_id=folder)
    loaded = get_optimizer_state_dict(fresh, resumed)
    loaded["state"] = {
        name: state | {"master_weight": state["master_weight"].float()}
        for name, state in loaded["state"].items()
    }
    dcp.load(loaded, checkpoint_id=folder)
    set_optimizer_state_dict(fresh, resumed, loaded)
    assert_identical(master_bits(resumed), master_bits(optimizer))


@pytest.mark.xdist_group("ranks")
def test_sharded_checkpoint_of_format_1_keeps_every_bit_by_the_documented_way(tmp_path):
    two_ranks().run(format_1_opens_whole, tmp_path)


def test_sgd_with_state_for_its_16_bit_parameters_only():
    model = nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2))
    saved, resumed = (fused_optim.SGD(model.parameters()) for _ in range(2))
    train(saved, steps=2)
    model.zero_grad()
    set_optimizer_state_dict(model, resumed, get_optimizer_state_dict(model, saved))
    assert resumed.state[model[0].weight]["step"] == 2


@pytest.mark.parametrize(
    ("cls", "dtype", "options"),
    [
        (fused_optim.SGD, torch.bfloat16, {}),
        (fused_optim.apex.FusedAdagrad, torch.bfloat16, {}),
        (fused_optim.apex.FusedSGD, torch.float32, {"momentum": 0.9, "dampening": 0.5}),
    ],
    ids=["SGD", "FusedAdagrad", "FusedSGD"],
)
def test_format_1_without_counts_opens_by_the_documented_way(cls, dtype, options, tmp_path):
    model = nn.Linear(4, 4).to(dtype)
    saved = cls(model.parameters(), lr=0.1, **options)
    train(saved, steps=2)
    model.zero_grad()
    checkpoint = copy.deepcopy(get_optimizer_state_dict(model, saved))
    for state in checkpoint["state"].values():
        del state["step"]
    dcp.save(checkpoint, checkpoint_id=tmp_path)
    resumed = cls((model := copy.deepcopy(model)).parameters(), lr=1, **options)
    loaded = get_optimizer_state_dict(model, resumed)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(loaded, checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(loaded, checkpoint_id=tmp_path, planner=planner)
    set_optimizer_state_dict(model, resumed, loaded)
    train(saved, resumed)
    torch.testing.assert_close(params_of(resumed), params_of(saved))
