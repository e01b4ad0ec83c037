"""The functional optimizers under TorchScript, whose optimiser must not drop or reorder a step."""

import subprocess
import sys

import pytest
import torch
from torch import Tensor

from functional_cases import CLASSES, every_class, grads_of, make, our_class
from fused_optim.functional import (
    FunctionalAdagrad,
    FunctionalAdam,
    FunctionalAdamW,
    FunctionalRMSprop,
    adam,
    sgd,
)
from helpers import assert_identical, clones, make_params, set_grads

pytestmark = pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit)")


def run_python(code, *args):
    done = subprocess.run(
        [sys.executable, "-c", code, *args], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done


def holder(optimizer):
    """As some versions of DistributedOptimizer hold one."""

    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.optimizer = optimizer

        def forward(self, grads: list[Tensor | None]) -> None:
            self.optimizer.step(grads)

        @torch.jit.export
        def one(self, param: Tensor, grad: Tensor | None) -> None:
            self.optimizer.step_param(param, grad)

    return torch.jit.script(Holder())


def train_rmsprop(params: list[Tensor], steps: int) -> Tensor:
    optimizer = FunctionalRMSprop(params, lr=0.1, momentum=0.5, centered=True)
    before = params[0] * 2
    for _ in range(steps):
        grads: list[Tensor | None] = []
        for param in params:
            grads.append(param.detach().sin())
        optimizer.step(grads)
    return params[0] * 2 - before


def train_by_functions(start: Tensor) -> Tensor:
    param, first, second = start.clone(), torch.zeros_like(start), torch.zeros_like(start)
    count, before = torch.zeros([]), param * 2
    buffers: list[Tensor | None] = [None]
    for _ in range(3):
        adam(
            [param],
            [param.sin()],
            [first],
            [second],
            [],
            [count],
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=0.1,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        sgd(
            [param],
            [param.sin()],
            buffers,
            weight_decay=0.0,
            momentum=0.9,
            lr=0.1,
            dampening=0.5,
            nesterov=False,
            maximize=False,
        )
    return param * 2 - before + count


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_compiles_where_none_of_its_names_are_defined(name):
    cls = our_class(name)
    assert eval("script(cls)", {"script": torch.jit.script, "cls": cls}) is cls
    assert torch.jit._state._get_script_class(cls) is not None


@every_class
def test_a_scripted_class_equals_the_eager_one(case, device):
    params = make_params(device, torch.bfloat16)[:3] + make_params(device)[3:]
    others = clones(params)
    eager, scripted = make(case, params), holder(make(case, others))
    for skip in [(1,), (), (0, 4), ()]:  # the graph is optimised after its first runs
        set_grads(params, others, skip=skip)
        eager.step(grads_of(params))
        scripted(grads_of(others))
        eager.step_param(params[4], params[4].grad)
        scripted.one(others[4], others[4].grad)
        assert_identical(others, params)
    with pytest.raises(torch.jit.Error, match="7 parameters, but gradients has 1"):
        scripted([None])


def test_steps_inside_scripted_functions(device):
    by_class, by_functions = torch.jit.script(train_rmsprop), torch.jit.script(train_by_functions)
    for _ in range(3):
        params = make_params(device)
        others = clones(params)
        torch.testing.assert_close(by_class(params, 3), train_rmsprop(others, 3))
        torch.testing.assert_close(params, others)
        start = torch.randn(9, device=device)
        torch.testing.assert_close(by_functions(start), train_by_functions(start))


def decays_by_default(params: list[Tensor]) -> list[tuple[float, bool]]:
    coupled, decoupled = FunctionalAdam(params), FunctionalAdamW(params)
    return [
        (coupled.defaults["weight_decay"], coupled.decoupled_weight_decay),
        (decoupled.defaults["weight_decay"], decoupled.decoupled_weight_decay),
    ]


def test_adamw_keeps_its_own_defaults_when_scripted():
    for function in (decays_by_default, torch.jit.script(decays_by_default)):
        assert function(make_params()) == [(0, False), (0.01, True)]


def first_sum(params: list[Tensor]) -> Tensor:
    return FunctionalAdagrad(params, initial_accumulator_value=2.0).state[params[0]]["sum"]


def test_a_scripted_adagrad_makes_its_state_at_once():
    assert torch.jit.script(first_sum)([torch.ones(2).half()]).tolist() == [2, 2]


LOAD = """
import sys, warnings, torch
jit = torch.jit._state
compiled = lambda: len(jit._python_cu.get_functions()) + len(jit._script_classes)
before = compiled()
with warnings.catch_warnings():
    warnings.simplefilter("error")
    import fused_optim, fused_optim.apex, fused_optim.functional
assert compiled() == before, "importing scripted something"
folder, start = sys.argv[1], torch.arange(5.0)
by_class, by_functions = (torch.jit.load(f"{folder}/{name}.pt") for name in ("class", "functions"))
torch.save([by_class([start.clone()], 3), by_functions(start)], f"{folder}/results.pt")
"""


def test_a_new_process_imports_quietly_and_runs_saved_functions(tmp_path):
    torch.jit.save(torch.jit.script(train_rmsprop), f"{tmp_path}/class.pt")
    torch.jit.save(torch.jit.script(train_by_functions), f"{tmp_path}/functions.pt")
    run_python(LOAD, tmp_path)
    start = torch.arange(5.0)
    expected = [train_rmsprop([start.clone()], 3), train_by_functions(start)]
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected)
