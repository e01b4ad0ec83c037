"""step_in_backward gives the result of ordinary steps, with no gradient left in memory."""

import collections
import copy
import gc
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import fused_optim
from cases import ONE_EACH
from fused_optim import apex, step_in_backward
from helpers import assert_identical, make_params, snapshot


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.head = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 11)
        self.head.weight = self.embed.weight

    def forward(self):
        tokens = torch.arange(11, device=self.head.bias.device)
        return nn.functional.cross_entropy(
            self.head(self.hidden(self.hidden(self.embed(tokens)).tanh())), tokens.roll(1)
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "case", [case for case in ONE_EACH if not case.joins_tensors], ids=lambda case: case.name
)
def test_equals_ordinary_steps(case, device):
    models = [model := Tied().to(device), copy.deepcopy(model)]
    early, ordinary = (case.ours(each.parameters(), max_grad_value=0.05) for each in models)
    schedulers = [fused_optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (early, ordinary)]
    with step_in_backward(early):
        for _ in range(3):
            ordinary.zero_grad()
            for each in models:
                each().backward()
            assert all(param.grad is None for param in model.parameters())
            ordinary.step()
            early.load_state_dict(early.state_dict())
            for scheduler in schedulers:
                scheduler.step()
    model().backward()
    assert model.head.bias.grad is not None
    assert_identical(snapshot(early), snapshot(ordinary))


def test_only_gradients_in_flight_are_alive():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(6)))
    alive = []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in model.parameters()))
        )
    step_in_backward(fused_optim.AdamW(model.parameters()))
    model(torch.ones(4)).sum().backward()
    assert alive == [1] * 6


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 1.0},
        {"skip_nonfinite": True},
        {"accumulation_steps": 2},
        {"ema_decay": 0.0},
    ],
    ids=str,
)
def test_refuses_options_that_span_parameters(options):
    with pytest.raises(RuntimeError, match=f"cannot be used with {next(iter(options))}"):
        step_in_backward(fused_optim.AdamW(Tied().parameters(), **options))


def assert_refused(optimizer, backward, cause):
    before = snapshot(optimizer)
    with step_in_backward(optimizer), pytest.raises(RuntimeError, match=cause):
        backward()
    assert_identical(snapshot(optimizer), before)


def test_refuses_a_scaled_loss():
    model = Tied()
    assert_refused(
        fused_optim.AdamW(model.parameters()),
        lambda: (scaler := torch.amp.GradScaler("cpu"), scaler.scale(model()).backward()),
        "GradScaler",
    )


def test_refuses_a_scaler_that_is_first_used_in_a_later_pass():
    model = Tied()
    optimizer = fused_optim.SGD(model.parameters())
    with step_in_backward(optimizer):
        model().backward()
        before, scaler = snapshot(optimizer), torch.amp.GradScaler("cpu")
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.scale(model()).backward()
    assert_identical(snapshot(optimizer), before)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


def test_refuses_ddp_even_if_it_comes_later(one_rank):
    model, other = nn.Linear(3, 3), nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
    optimizer = fused_optim.AdamW(model.parameters())
    with step_in_backward(optimizer):
        model(other(torch.ones(3))).sum().backward()
        before, wrapped = snapshot(optimizer), nn.parallel.DistributedDataParallel(model)
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            wrapped(torch.ones(3)).sum().backward()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.slow
def test_refuses_a_scaler_that_is_older_than_the_import():
    program = """
import torch
weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
loss = scaler.scale(weight.sum())
import fused_optim
with fused_optim.step_in_backward(fused_optim.SGD([weight])):
    loss.backward()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "while a GradScaler is in use" in result.stderr


def test_a_frozen_heap_hides_no_scaler_and_does_not_grow():
    model, scaler = Tied(), torch.amp.GradScaler("cpu")
    loss = scaler.scale(model())
    gc.freeze()
    try:
        later = [[]]
        assert_refused(fused_optim.AdamW(model.parameters()), loss.backward, "GradScaler")
        assert any(each is later for each in gc.get_objects())  # which omits frozen ones
    finally:
        gc.unfreeze()


def test_refuses_to_step_the_averages():
    model = Tied()
    optimizer = fused_optim.SGD(model.parameters(), ema_decay=0.5)
    model().backward()
    optimizer.step()
    with optimizer.ema_weights():
        optimizer.param_groups[0]["ema_decay"] = None
        assert_refused(optimizer, lambda: model().backward(), "inside ema_weights")


@pytest.mark.parametrize("calls_step", [False, True], ids=["alone", "with step()"])
@pytest.mark.parametrize(
    "make",
    [
        apex.FusedAdam,
        apex.FusedNovoGrad,
        lambda groups: apex.FusedAdam(groups, capturable=True),
        lambda groups: apex.FusedLAMB(groups, max_grad_norm=None),
    ],
    ids=["adam", "novograd", "capturable", "lamb"],
)
def test_counts_in_groups_advance_once_for_each_pass(make, calls_step):
    models = [model := Tied(), copy.deepcopy(model)]
    early, ordinary = (
        make([{"params": each.hidden.parameters()}, {"params": each.head.parameters()}])
        for each in models
    )
    handle = step_in_backward(early)
    for index in range(5):
        if index == 3:
            handle.remove()
        for each in models:
            each.zero_grad()
            each().backward()
        ordinary.step()
        if calls_step or index >= 3:
            early.step()
        assert [group["step"] for group in early.param_groups] == [index + 1] * 2
    assert_identical(snapshot(early), snapshot(ordinary))


@pytest.mark.parametrize("in_closure", [False, True])
def test_several_passes_for_one_step_are_refused(in_closure):
    model = Tied()
    optimizer = fused_optim.AdamW(model.parameters())

    def one_pass():
        with step_in_backward(optimizer):
            model().backward()

    one_pass()
    if not in_closure:
        one_pass()
    with pytest.raises(RuntimeError, match="2 backward passes ran for this step"):
        optimizer.step(one_pass if in_closure else None)
    optimizer.step(one_pass)


def test_passes_over_different_parameters_may_share_a_step():
    params = make_params(shapes=[(3,), (4,)])
    optimizer = fused_optim.AdamW(params)
    with step_in_backward(optimizer), step_in_backward(optimizer):
        for param in params:
            param.sum().backward()
        optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [1, 1]


def test_torchs_clipping_is_refused_only_after_such_a_pass():
    model, other = Tied(), Tied()
    optimizer = fused_optim.SGD(model.parameters())
    with step_in_backward(optimizer):
        (model() + other()).backward()
        with pytest.raises(RuntimeError, match="with clip_grad_norm_"):
            clip_grad_norm_(model.parameters(), 1.0)
        with pytest.raises(RuntimeError):
            nn.utils.clip_grad_value_(model.parameters(), 1.0)
        clip_grad_norm_(model.parameters(), math.inf)  # as trainers ask for a norm to log
        optimizer.step()
    other.head.bias.grad = None
    compiled = torch.compile(clip_grad_norm_, fullgraph=True, backend="eager")
    assert compiled(list(other.parameters()), 0.01) > 0.1
    assert clip_grad_norm_(other.parameters(), 1.0) == pytest.approx(0.01, rel=1e-4)


def test_refuses_a_copied_scaler_but_not_one_that_is_idle():
    model, scaler = Tied(), copy.deepcopy(torch.amp.GradScaler("cpu"))
    optimizer = fused_optim.SGD(model.parameters())
    with step_in_backward(optimizer):
        model().backward()
    assert_refused(optimizer, scaler.scale(model()).backward, "GradScaler")


def test_clipping_after_the_pass_is_refused():
    model, other = Tied(), Tied()
    optimizer = fused_optim.AdamW(model.parameters())
    with step_in_backward(optimizer):
        (model() + other()).backward()
    with pytest.raises(RuntimeError, match="with clip_grad_norm_"):
        fused_optim.clip_grad_norm_(model.parameters(), 1.0)
    assert fused_optim.clip_grad_norm_(other.parameters(), 1.0) > 0
    model.hidden.bias.sum().backward()  # an ordinary pass, which leaves the others out
    assert fused_optim.clip_grad_norm_(model.parameters(), 9.0) == pytest.approx(8**0.5)


def test_a_parameter_follows_its_group_through_edits():
    params = [nn.Parameter(torch.zeros(())) for _ in range(3)]
    optimizer = fused_optim.SGD([{"params": [p], "lr": lr} for lr, p in enumerate(params, 1)])
    with step_in_backward(optimizer):
        optimizer.param_groups.reverse()
        del optimizer.param_groups[0]
        sum(params).backward()
    assert [param.item() for param in params] == [-1, -2, 0]
    assert params[2].grad == 1


def test_passes_in_two_threads():
    """As a model on two devices has."""

    class Preempted(collections.defaultdict):
        def values(self):
            for value in super().values():
                time.sleep(1e-3)
                yield value

    halves = [make_params(shapes=[(2,)] * 50) for _ in range(2)]
    optimizer = fused_optim.Adam(halves[0] + halves[1])
    optimizer.state = Preempted(dict)
    with step_in_backward(optimizer), ThreadPoolExecutor(2) as pool:
        list(pool.map(torch.Tensor.backward, [torch.stack(half).sum() for half in halves]))
    assert [optimizer.state[param]["step"] for half in halves for param in half] == [1] * 100


def test_the_first_pass_does_not_read_all_state_for_each_parameter():
    walks = []

    class Watched(dict):
        def __iter__(self):
            walks.append(len(self))
            return super().__iter__()

        def values(self):
            return [self[key] for key in self]

        def __missing__(self, key):
            return self.setdefault(key, {})

    optimizer = fused_optim.Adam(params := make_params(shapes=[(2,)] * 50))
    optimizer.state = Watched()
    with step_in_backward(optimizer):
        torch.stack(params).sum().backward()
    assert sum(walks) <= len(optimizer.state) == 50


@pytest.mark.parametrize("way", ["boxed", "hook"])
def test_refuses_other_nested_passes(way):
    weight, inputs = nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)

    def nested(_):
        with torch.enable_grad():
            weight.sum().backward()

    class Boxed(torch.autograd.Function):
        boxed_grads_call = True
        forward = staticmethod(lambda context, inputs: inputs.clone())
        backward = staticmethod(lambda context, grads: nested(grads))

    outputs = Boxed.apply(inputs) if way == "boxed" else inputs * 2
    if way == "hook":
        outputs.register_hook(nested)
    assert_refused(fused_optim.SGD([weight]), outputs.sum().backward, "nested backward pass")


def test_refuses_reentrant_checkpointing(device):
    layer = nn.Linear(3, 3, device=device)

    def backward(reentrant):
        inputs = torch.ones(3, device=device, requires_grad=True)
        once = checkpoint(layer, inputs, use_reentrant=reentrant)
        checkpoint(layer, once, use_reentrant=reentrant).sum().backward()

    optimizer = fused_optim.AdamW(layer.parameters())
    assert_refused(optimizer, lambda: backward(True), "use_reentrant=False")
    optimizer.zero_grad()
    with step_in_backward(optimizer):
        backward(False)
    assert optimizer.state[layer.weight]["step"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("inner", "outer"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_refuses_reentrant_checkpointing_across_devices(inner, outer):
    layer = nn.Linear(3, 3, device=inner)
    inputs = torch.ones(3, device=outer, requires_grad=True)
    outputs = checkpoint(lambda x: layer(x.to(inner)).to(outer), inputs, use_reentrant=True)
    assert_refused(fused_optim.AdamW(layer.parameters()), outputs.sum().backward, "use_reentrant")
