"""torch.ops.fused_optim, called directly."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fused_optim
from helpers import assert_identical, make_params, train

step = torch.ops.fused_optim.step


def adagrad_arguments(device="cpu", **changes):
    def ones():
        return torch.ones(5, device=device)

    state = [ones() * 3, torch.zeros((), device=device), ones() * 3, torch.zeros((), device=device)]
    return {
        "rule": "adagrad",
        "params": [ones(), ones()],
        "grads": [ones(), ones()],
        "state": state,
        "options": [0.5],
        "option_tensors": [],
    } | changes


def test_documented_call(device):
    arguments = adagrad_arguments(device)
    step(**arguments)
    assert [tensor.flatten()[0].item() for tensor in arguments["params"] + arguments["state"]] == [
        0.75,
        0.75,
        4,
        1,
        4,
        1,
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rule": "adamant"}, "no rule named 'adamant'"),
        ({"grads": [torch.ones(5)]}, "grads has 1 entries, but the 2 entries of params need 2"),
        ({"state": []}, "state has 0 entries, but the 2 entries of params need 4"),
        ({"grads": [torch.ones(5), torch.ones(6)]}, r"params\[1\]: the gradient has shape \[6\]"),
        ({"grads": [torch.ones(5), torch.ones(5, device="meta")]}, "the gradient is on meta"),
        ({"options": [0.0] * 40}, "options has 40 entries"),
        ({"options": [0.5, 0.5], "group_sizes": [3, -1]}, "do not add up"),
        ({"group_sizes": [1]}, "do not add up"),
        ({"roles": [0]}, "roles has 1"),
        ({"roles": [0, 7]}, "7 is not a role"),
        ({"option_tensors": [torch.ones(())]}, "option_positions has 0"),
        ({"option_tensors": [torch.ones(())], "option_positions": [-1]}, "out of range"),
        ({"found_inf": torch.ones(0)}, "found_inf must be"),
        ({"grad_norm": torch.ones(())}, "grad_norm must be float64"),
        ({"stages": [float("nan")]}, "max_grad_norm is out of range"),
        ({"stages": [0.0] * 40}, "stages has 40"),
        ({"option_names": ["beta1"]}, "the rule 'adagrad' has no 'beta1'"),
        ({"option_names": ["lr", "eps"]}, "1 entries for 1 group.* and 2 option_names"),
        ({"state_keys": ["sum", "ema"]}, "state_keys lacks 'step'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(changes, cause):
    arguments = adagrad_arguments(**changes)
    with pytest.raises(RuntimeError, match=cause):
        step(**arguments)
    assert_identical(arguments["params"], [torch.ones(5)] * 2)


def test_opcheck(device):
    torch.library.opcheck(step.default, tuple(adagrad_arguments(device).values()))


def test_meta_tensors():
    assert step(**adagrad_arguments("meta")) is None


def test_a_step_is_one_native_call(device):
    params = make_params(device)
    optimizer = fused_optim.AdamW([{"params": params[:2]}, {"params": params[2:], "lr": 0.1}])
    train(optimizer)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert [event.name for event in profile.events() if "::" in event.name] == ["fused_optim::step"]
    assert optimizer.state[params[0]]["step"] == 2


def test_make_fx_is_refused_since_it_would_drop_the_step():
    (param,) = make_params(shapes=[(3,)])
    train(optimizer := fused_optim.AdamW([param]))
    with pytest.raises(RuntimeError, match="make_fx cannot see into step"):
        make_fx(lambda: optimizer.step())()


def test_named_arguments(device):
    by_position, by_name = adagrad_arguments(device), adagrad_arguments(device)
    step(**by_position | {"options": [0.5, 0, 0, 1, 0, 0, 0.25], "stages": [0, 0.5]})
    state = by_name["state"]
    names = {
        "options": [0.25, 1, 0],
        "option_names": ["eps", "maximize", "lr"],
        "option_tensors": [torch.tensor(0.5, device=device)],
        "option_positions": [2],
        "state": state[1::2] + state[::2],
        "state_keys": ["step", "sum"],
        "stages": [0.5],
        "stage_names": ["max_grad_value"],
    }
    step(**by_name | names)
    assert_identical([by_name["params"], state], [by_position["params"], by_position["state"]])
    assert by_name["params"][0][0] > 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_does_not_take_a_call_for_dead_code():
    @torch.jit.script
    def descend(param: torch.Tensor, grad: torch.Tensor) -> None:
        none: list[torch.Tensor] = []
        torch.ops.fused_optim.step("sgd", [param], [grad], none, [0.5], none)

    param = torch.zeros(2)
    for _ in range(4):  # it optimises after profiling
        descend(param, torch.ones(2))
    assert param.tolist() == [-2, -2]
