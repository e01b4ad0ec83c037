"""Several rules as one optimizer, against torch's optimizers after one clip_grad_norm_."""

import collections
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, StepLR
from torch.testing import assert_close

import fused_optim
from cases import ONE_EACH, Case
from composed import ALL, Composed
from copies import through_a_file
from fused_optim import Combined
from fused_optim.apex import FusedAdam
from helpers import (
    assert_identical,
    assert_matches,
    clones,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
)
from scaling import either_way, scaled_step

SGD, ADAMW = Case("SGD", {"lr": 0.05, "momentum": 0.9}), Case("AdamW", {"lr": 0.02, "eps": 0.1})


class Apart:
    """Optimizers that step one after another."""

    def __init__(self, members):
        self.members = members
        self.param_groups = [group for member in members for group in member.param_groups]

    @property
    def state(self):
        return {param: state for member in self.members for param, state in member.state.items()}

    def step(self):
        for member in self.members:
            member.step()


def ours(params, first=SGD, second=ADAMW, each=None, **stages):
    each = each or {}
    return Combined([first.ours(params[:3], **each), second.ours(params[3:], **each)], **stages)


def oracle(params, first=SGD, second=ADAMW):
    return Apart([first.oracle(params[:3]), second.oracle(params[3:])])


@pytest.mark.parametrize("stages", [{}, ALL], ids=["plain", "stages"])
@pytest.mark.parametrize("case", ONE_EACH, ids=lambda case: case.name)
def test_matches_torch_after_one_clip(case, stages, device):
    params = make_params(device, torch.float64)
    combined = ours(params, second=case, **stages)
    expected = Composed(oracle(twins(params), second=case), **stages)
    train(combined, expected, steps=4, skip=(1,))
    train(combined, expected, steps=8)
    assert_matches(combined, expected, rtol=1e-7, atol=1e-7)
    if stages:
        assert_close(combined.grad_norm.cpu(), expected.grad_norm)


def test_muon_with_adamw_has_the_norm_of_the_model(device):
    params = make_params(device, shapes=[(8, 6), (8, 6), (5, 9), (7,), (3, 2, 2)])
    combined = ours(params, Case("Muon"), max_grad_norm=0.5)
    apart = Apart([fused_optim.Muon((copies := clones(params))[:3]), ADAMW.ours(copies[3:])])
    train(combined, expected := Composed(apart, max_grad_norm=0.5), steps=3)
    assert_close(combined.grad_norm, expected.grad_norm)
    assert_close(params, copies, rtol=0, atol=1e-4)


def test_sparse_table_with_a_dense_head(device):
    def trained(make, clip):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)).double().to(device)
        optimizer = make(*(list(layer.parameters()) for layer in model))
        for rows in torch.randint(9, (5, 3)).to(device):
            model.zero_grad()
            model(rows).square().sum().backward()
            clip([param.grad for param in model.parameters()])
            optimizer.step()
        return model.state_dict()

    def clip(grads):
        norm = torch.nn.utils.get_total_norm([grad.to_dense() for grad in grads])
        for grad in grads:
            grad.mul_((0.5 / (norm + 1e-6)).clamp(max=1))

    def members(optim, table, head):
        return [optim.SparseAdam(table, eps=0.1), optim.AdamW(head, eps=0.1)]

    assert_close(
        trained(lambda *parts: Combined(members(fused_optim, *parts), max_grad_norm=0.5), len),
        trained(lambda *parts: Apart(members(torch.optim, *parts)), clip),
    )


def test_an_inf_in_one_member_skips_all(device):
    optimizer = ours(params := make_params(device), skip_nonfinite=True)
    train(optimizer)
    before = snapshot(optimizer)
    params[0].grad[0, 0] = torch.inf
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_fault_in_the_last_member_changes_nothing(device):
    optimizer = ours(params := make_params(device))
    train(optimizer)
    optimizer.state[params[-1]]["exp_avg"] = torch.ones(2, device=device)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"param_groups\[1\]\['params'\]\[3\]"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def reloaded(optimizer):
    resumed = ours(clones(params_of(optimizer)))
    resumed.load_state_dict(through_a_file(optimizer, map_location="cpu"))
    return resumed


@pytest.mark.parametrize(
    "resume", [reloaded, copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_resumed_in_mid_window(resume, device):
    params = make_params(device, torch.bfloat16)
    members = [
        SGD.ours(params[:3], master_weights=True),
        ADAMW.ours(params[3:], state_dtype="int8"),
    ]
    train(unbroken := Combined(members, **ALL), steps=4)
    resumed = resume(unbroken)
    for each in (unbroken, resumed):
        each.optimizers[1].param_groups[0]["lr"] = 0.5
    train(unbroken, resumed, steps=5)
    assert_identical(snapshot(resumed), snapshot(unbroken))
    assert resumed.param_groups[1]["lr"] == 0.5


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "first", [Case("Adagrad"), Case("SGD"), Case("Muon")], ids=lambda case: case.name
)
@pytest.mark.parametrize("stages", [{}, ALL], ids=["plain", "stages"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint(first, stages, flat, tmp_path):
    model = nn.ParameterList(make_params(shapes=[(3, 4)] * 5))
    train(unbroken := ours(list(model), first, **stages), steps=4)
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    saved = get_optimizer_state_dict(model, unbroken, options=options)
    torch.distributed.checkpoint.save(saved, checkpoint_id=tmp_path)
    fresh = nn.ParameterList(clones(model))
    resumed = ours(list(fresh), first, **stages)
    loaded = get_optimizer_state_dict(fresh, resumed, options=options)
    torch.distributed.checkpoint.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(fresh, resumed, loaded, options=options)
    train(unbroken, resumed, steps=4)
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_from_separate_optimizers_of_torch_and_back():
    params = make_params(dtype=torch.float64)
    unbroken, theirs = oracle(twins(params)), oracle(params)
    train(unbroken, theirs, steps=2)
    members = [SGD.ours(params[:3]), ADAMW.ours(params[3:])]
    for member, saved in zip(members, theirs.members, strict=True):
        member.load_state_dict(through_a_file(saved))
    train(unbroken, combined := Combined(members, skip_nonfinite=True), steps=2)
    back = oracle(params)
    for member, checkpoint in zip(back.members, combined.torch_state_dict(), strict=True):
        member.load_state_dict(checkpoint)
    assert back.members[1].param_groups[0].keys() == unbroken.param_groups[1].keys()
    train(unbroken, back, steps=2)
    assert_matches(back, unbroken)


def test_checkpoint_of_other_members_is_refused():
    params = make_params()
    plain = fused_optim.AdamW([{"params": params[:3]}, {"params": params[3:]}])
    with pytest.raises(ValueError, match="same members"):
        ours(params).load_state_dict(plain.state_dict())
    train(swapped := ours(params, ADAMW, SGD))
    with pytest.raises(ValueError, match="another kind of optimizer"):
        ours(params).load_state_dict(swapped.state_dict())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", [SGD, Case("Adamax")], ids=lambda case: case.name)
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: OneCycleLR(optimizer, 0.05, total_steps=10),
        lambda optimizer: CyclicLR(optimizer, 0.01, 0.05, step_size_up=3),
        lambda optimizer: StepLR(optimizer, 2),
    ],
    ids=["OneCycleLR", "CyclicLR", "StepLR"],
)
@pytest.mark.parametrize("on_members", [False, True])
def test_schedulers(first, schedule, on_members):
    params = make_params(dtype=torch.float64)
    combined, expected = ours(params, first), oracle(twins(params), first)
    scheduled = [*(combined.optimizers if on_members else [combined]), *expected.members]
    schedulers = [schedule(each) for each in scheduled]
    for _ in range(9):
        train(combined, expected)
        for scheduler in schedulers:
            scheduler.step()
    assert_matches(combined, expected)


@either_way
def test_grad_scaler(fused, device):
    params = make_params(device)
    scaled, plain = (
        ours(each, each={"fused": fused}, max_grad_norm=2.0) for each in (params, clones(params))
    )
    assert getattr(scaled, "_step_supports_amp_scaling", None) == fused
    scaler = torch.amp.GradScaler(device.type)
    for overflow in (True, False, True, False):
        set_grads(params, params_of(plain))
        scaled_step(scaler, scaled, overflow)
        if not overflow:
            plain.step()
    assert_close(snapshot(scaled), snapshot(plain))


def test_hooks_and_closure_run_once():
    optimizer, calls = ours(params := make_params()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    set_grads(params)
    assert optimizer.step(lambda: calls.append("closure") or 7) == 7
    assert calls == ["pre", "closure", "post"]
    optimizer.zero_grad()
    assert all(param.grad is None for param in params)


def test_groups_added_in_mid_window():
    params = make_params(dtype=torch.float64, shapes=[(3,)] * 7)
    optimizer = ours(params[:4], accumulation_steps=2)
    train(optimizer, scale=0)
    optimizer.add_param_group({"params": params[4], "member": 0})
    optimizer.add_param_group({"params": params[5], "lr": 0.5})
    optimizer.optimizers[0].add_param_group({"params": params[6]})
    wide = twins(params)
    expected = Apart([SGD.oracle(wide[:3]), ADAMW.oracle(wide[3:4])])
    expected = Apart(
        [
            *expected.members,
            SGD.oracle([wide[4]]),
            ADAMW.oracle([wide[5]], lr=0.5),
            SGD.oracle([wide[6]]),
        ]
    )
    set_grads(params, wide)
    for param in params:
        param.grad *= 2
    optimizer.step()
    expected.step()
    assert_matches(optimizer, expected)
    assert [len(member.param_groups) for member in optimizer.optimizers] == [3, 2]


@pytest.mark.parametrize(
    ("group", "cause"),
    [({}, "in both"), ({"member": 2}, "index of one"), ({"ema_decay": 0.5}, "whole optimizer")],
)
def test_bad_group_is_not_added(group, cause):
    optimizer = ours(params := make_params())
    with pytest.raises(ValueError, match=cause):
        optimizer.add_param_group({"params": params[0], **group})
    assert [len(each.param_groups) for each in (optimizer, *optimizer.optimizers)] == [2, 1, 1]


def test_step_in_backward():
    params = make_params()
    early, late = ours(params), ours(clones(params))
    with fused_optim.step_in_backward(early):
        for optimizer in (early, late) * 2:
            sum(param.square().sum() for param in params_of(optimizer)).backward()
            late.step()
            late.zero_grad()
    assert_identical(snapshot(early), snapshot(late))


def test_ema_weights():
    train(optimizer := ours(params := make_params(), ema_decay=0.5), steps=2)
    with optimizer.ema_weights():
        assert_identical(params, [optimizer.state[param]["ema"] for param in params])


def test_a_member_on_another_device_goes_to_torch():
    optimizer = ours(params := make_params()[:3] + make_params("meta"))
    train(optimizer, steps=2)
    assert [optimizer.state[params[index]]["step"] for index in (0, -1)] == [2, 2]


def test_members_show_their_share_and_do_not_act_alone():
    train(optimizer := ours(params := make_params()))
    first, second = optimizer.optimizers
    assert len(second.state_dict()["state"]) == len(params) - 3
    assert second.state[params[3]] is optimizer.state[params[3]]
    train(copy.deepcopy(second))
    first.state.clear()
    assert len(optimizer.state) == len(params) - 3
    for call in (first.step, first.ema_weights, lambda: first.load_state_dict(first.state_dict())):
        with pytest.raises(RuntimeError, match="on the Combined"):
            call()


def test_state_is_freed_with_the_last_reference():
    train(optimizer := ours(params := make_params()))
    moment = weakref.ref(optimizer.state[params[-1]]["exp_avg"])
    gc.disable()
    try:
        del optimizer
        assert moment() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("make", "stages", "error", "remedy"),
    [
        (lambda p: fused_optim.Adam(p[3:], ema_decay=0.5), {}, ValueError, "ema_decay=None"),
        (lambda p: fused_optim.LAMB(p[3:]), {}, ValueError, "max_grad_norm=None"),
        (lambda p: fused_optim.Adam(p[2:]), {}, ValueError, "to one member"),
        (lambda p: torch.optim.Adam(p[3:]), {}, TypeError, "fused_optim's own"),
        (lambda p: FusedAdam(p[3:]), {}, TypeError, "fused_optim's own"),
        (lambda p: Combined([fused_optim.Adam(p[3:])]), {}, TypeError, "single rule"),
        (lambda p: ours(p).optimizers[1], {}, ValueError, "another Combined"),
        (lambda p: fused_optim.Adam(p[3:]), {"state_dtype": "int8"}, TypeError, "to the members"),
        (lambda p: fused_optim.Adam(p[3:]), {"max_grad_norm": -1}, ValueError, "above 0"),
    ],
)
def test_refusals_leave_the_members_usable(make, stages, error, remedy):
    first = SGD.ours((params := make_params())[:3])
    before = first.state_dict()
    with pytest.raises(error, match=remedy):
        Combined([first, make(params)], **stages)
    assert first.state_dict() == before
    train(first)


@pytest.mark.gpu
def test_graph_replays():
    params = make_params("cuda")
    captured, eager = ours(params, **ALL), ours(clones(params), **ALL)
    train(captured, eager)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(7):
        graph.replay()
        eager.step()
    assert_identical(snapshot(captured), snapshot(eager))


@pytest.mark.parametrize("whose", ["whole", "members"])
def test_assigning_an_empty_state_starts_afresh(whose):
    def make(params):
        return fused_optim.Combined([fused_optim.Adam(params[:1]), fused_optim.AdamW(params[1:])])

    train(used := make(make_params()), steps=2)
    for optimizer in [used] if whose == "whole" else used.optimizers:
        optimizer.state = collections.defaultdict(dict)
    train(used, fresh := make(clones(params_of(used))), steps=2)
    assert_identical(params_of(used), params_of(fresh))
    assert [state["step"] for state in used.optimizers[0].state.values()] == [2]


def test_a_shallow_copy_leaves_the_members_with_the_original():
    first, *rest = make_params()
    combined = fused_optim.Combined([fused_optim.SGD([first])])
    copy.copy(combined)
    combined.optimizers[0].add_param_group({"params": rest})
    assert len(combined.param_groups) == 2
