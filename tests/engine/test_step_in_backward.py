"""step_in_backward gives the result of ordinary steps, with no gradient left in memory."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_optim
from cases import every_optimizer
from fused_optim import step_in_backward
from helpers import assert_identical, snapshot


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
@every_optimizer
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


def test_refuses_ddp():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = nn.Linear(3, 3)
        wrapped = nn.parallel.DistributedDataParallel(model)
        assert_refused(
            fused_optim.AdamW(model.parameters()),
            lambda: wrapped(torch.ones(3)).sum().backward(),
            "DistributedDataParallel",
        )
    finally:
        torch.distributed.destroy_process_group()


def test_refuses_a_scaled_loss_after_a_freeze():
    model, scaler = Tied(), torch.amp.GradScaler("cpu")
    loss = scaler.scale(model())
    gc.freeze()
    try:
        assert_refused(fused_optim.AdamW(model.parameters()), loss.backward, "GradScaler")
    finally:
        gc.unfreeze()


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
