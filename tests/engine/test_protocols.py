"""What other software expects of a torch optimizer."""

import copy
import inspect
import os
import subprocess
import sys

import pytest
import torch
from torch.nn import Parameter
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import fused_optim
from cases import NAMESAKES, Case, every_namesake, every_optimizer
from helpers import (
    assert_identical,
    assert_matches,
    clones,
    make_params,
    set_grads,
    snapshot,
    train,
    twins,
)


@pytest.mark.parametrize("case", [Case(name) for name in NAMESAKES], ids=str)
def test_signature_and_defaults_are_those_of_torch(case):
    cls, namesake = getattr(fused_optim, case.name), getattr(torch.optim, case.name)
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(each).parameters.values()]
        for each in (cls, namesake)
    )
    assert issubclass(cls, namesake)
    assert ours[: len(theirs)] == theirs
    assert cls([torch.ones(2, 2)]).defaults == namesake([torch.ones(2, 2)]).defaults


@every_optimizer
def test_closure_runs_once_with_grad_enabled(case, device):
    (param,) = make_params(device, shapes=[(3, 2)])
    optimizer, before, losses = case.ours([param]), param.detach().clone(), []

    def closure():
        losses.append(param.square().sum())
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [optimizer.step(closure), optimizer.step(closure=closure)] == losses
    assert not torch.equal(param, before)


class Subclass(fused_optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("cls", [fused_optim.AdamW, Subclass])
@pytest.mark.parametrize("differentiable", [False, True])
def test_hooks_fire_once_and_in_order(cls, differentiable):
    torch.optim.AdamW(make_params())  # makes torch wrap its own class's step
    optimizer, calls = cls([torch.ones(3)], differentiable=differentiable), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    with (
        register_optimizer_step_pre_hook(lambda *_: calls.append("global pre")),
        register_optimizer_step_post_hook(lambda *_: calls.append("global post")),
    ):
        train(optimizer)
    assert calls == ["global pre", "pre", "post", "global post"]


def test_step_shows_in_the_profiler():
    optimizer = fused_optim.AdamW(make_params())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(optimizer)
    assert {"Optimizer.step#AdamW.step", "fused_optim::step"} <= {
        event.name for event in profile.events()
    }


@pytest.mark.filterwarnings("error")
@every_namesake
def test_scheduler_that_also_cycles_momentum(case, device):
    params = make_params(device, torch.float64)
    pair = case.ours(params), case.oracle(twins(params))
    cycle = bool({"momentum", "betas"} & pair[0].defaults.keys())
    schedulers = [
        fused_optim.lr_scheduler.OneCycleLR(each, 0.05, total_steps=10, cycle_momentum=cycle)
        for each in pair
    ]
    for _ in range(9):
        train(*pair)
        for scheduler in schedulers:
            scheduler.step()
    assert_matches(*pair)


def test_tensor_betas(device):
    params = make_params(device, torch.float64)
    betas = tuple(torch.tensor(beta, device=device) for beta in (0.5, 0.75))
    ours, oracle = (
        fused_optim.Adam(params, betas=betas),
        torch.optim.Adam(twins(params), betas=(0.5, 0.75)),
    )
    train(ours, oracle, steps=3)
    assert_matches(ours, oracle)


def test_sgd_momentum_that_starts_late_or_is_reset(device):
    params = make_params(device, torch.float64)
    pair = (
        fused_optim.SGD(params, lr=0.1, dampening=0.5),
        torch.optim.SGD(twins(params), lr=0.1, dampening=0.5),
    )
    for momentum in (0, 0.9, 0.9, 0, 0.5, 0.5):
        for optimizer in pair:
            optimizer.param_groups[0]["momentum"] = momentum
            optimizer.state[optimizer.param_groups[0]["params"][0]].pop("momentum_buffer", None)
        train(*pair)
    assert_matches(*pair)


@every_optimizer
def test_group_added_in_mid_training(case, device):
    params = make_params(device, torch.float64)
    wide = twins(params)
    pair = case.ours(params[:2]), case.oracle(wide[:2])
    train(*pair, steps=2)
    for optimizer, each in zip(pair, (params, wide), strict=True):
        optimizer.add_param_group({"params": each[2:], "lr": 0.003})
    train(*pair, steps=2)
    assert_matches(*pair)


@every_optimizer
def test_backward_through_an_old_graph_is_an_error(case, device):
    (param,) = make_params(device, shapes=[(3, 2)])
    optimizer = case.ours([param])
    train(optimizer)
    versions = {key: value._version for key, value in optimizer.state[param].items()}
    loss = (param * param).sum()
    optimizer.step()
    assert all(optimizer.state[param][key]._version > version for key, version in versions.items())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "flags",
    [
        {"foreach": True},
        {"foreach": False},
        {"fused": True},
        {"fused": False},
        {"capturable": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "RMSprop"])
def test_flags_never_turn_the_kernels_off(name, flags, device):
    params = make_params(device, torch.bfloat16)
    cls = getattr(fused_optim, name)
    flagged, plain = cls(params, **flags), cls(clones(params))
    train(flagged, plain, steps=3)
    assert_identical(snapshot(flagged), snapshot(plain))
    for optimizer in (flagged, copy.deepcopy(flagged)):
        assert getattr(optimizer, "_step_supports_amp_scaling", False) == flags.get("fused", False)


def test_differentiable_goes_to_torch():
    def gradient_through_a_step(cls):
        start = torch.tensor([1.0, 2.0], requires_grad=True)
        param = start.clone()
        param.grad = start**2
        cls([param], lr=0.1, momentum=0.9, differentiable=True).step()
        return torch.autograd.grad(param.sum(), start)

    assert_identical(
        gradient_through_a_step(fused_optim.SGD), gradient_through_a_step(torch.optim.SGD)
    )


def test_other_devices_go_to_torch_beside_the_kernels():
    real, other = (
        Parameter(torch.ones(3, dtype=torch.float16)),
        Parameter(torch.ones(3, dtype=torch.float16, device="meta")),
    )
    optimizer = fused_optim.Adam([real, other])
    train(optimizer, steps=2)
    assert [optimizer.state[param]["exp_avg"].dtype for param in (real, other)] == [
        torch.float32,
        torch.float16,
    ]
    assert [optimizer.state[param]["step"].item() for param in (real, other)] == [2, 2]


def test_option_that_torch_lacks_is_not_dropped_on_other_devices():
    params = make_params("meta")
    set_grads(params)
    with pytest.raises(
        RuntimeError, match="on meta needs torch's own code, which has no eps_inside_sqrt"
    ):
        fused_optim.RMSprop(params, eps_inside_sqrt=True).step()


def test_first_step_in_inference_mode_leaves_ordinary_state():
    optimizer = fused_optim.Adam(params := make_params())
    set_grads(params)
    with torch.inference_mode():
        optimizer.step()
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_training_step_is_not_recompiled_under_a_schedule(backend):
    def weights(compile_step):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)
        optimizer = fused_optim.AdamW(model.parameters(), max_grad_norm=0.5, eps=0.1)
        scheduler = fused_optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)

        @compile_step
        def step(inputs):
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            optimizer.step()

        for index in range(8):
            with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
                step(torch.randn(5, 4))
            scheduler.step()
        return model.state_dict()

    torch.compiler.reset()
    torch.testing.assert_close(weights(torch.compile(backend=backend)), weights(lambda step: step))


@pytest.mark.parametrize(
    ("isa", "expected"),
    [
        ("portable", "instruction set     portable"),
        ("altivec", "'altivec' is not available on this CPU"),
    ],
)
def test_instruction_set_from_the_environment(isa, expected):
    result = subprocess.run(
        [sys.executable, "-m", "fused_optim"],
        env=os.environ | {"FUSED_OPTIM_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert expected in result.stdout + result.stderr
    assert (result.returncode == 0) == (isa == "portable")


def test_everything_in_torch_optim_is_here():
    assert [name for name in torch.optim.__all__ if not hasattr(fused_optim, name)] == []
