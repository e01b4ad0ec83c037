"""torch.ops.fused_optim, called directly."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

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


def test_a_step_is_one_call_of_the_op(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    calls, params = [], make_params(device)
    optimizer = fused_optim.AdamW([{"params": params[:2]}, {"params": params[2:], "lr": 0.1}])
    train(optimizer)
    with Recorder():
        optimizer.step()
    assert calls == [step.default]
    assert optimizer.state[params[0]]["step"] == 2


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
