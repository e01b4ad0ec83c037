"""Bad input raises an error that names the parameter and the cause, and changes nothing."""

import pytest
import torch
from torch.nn import Parameter

import fused_optim
from cases import every_optimizer
from helpers import assert_identical, make_params, set_grads, snapshot, train


def replace_grad(make):
    def spoil(param, state):
        param.grad.data = make(param.grad)

    return spoil


def replace_state(key, make):
    return lambda param, state: state.update({key: make(state[key])})


FAULTS = {
    "gradient has shape": replace_grad(lambda grad: grad.flatten()),
    "gradient has dtype complex float32": replace_grad(lambda grad: grad.to(torch.complex64)),
    "gradient has dtype int": replace_grad(lambda grad: grad.int()),
    "'exp_avg' has shape": replace_state("exp_avg", lambda value: value[:1]),
    "'exp_avg' has dtype float64": replace_state("exp_avg", lambda value: value.double()),
    "'exp_avg' has layout Sparse": replace_state("exp_avg", lambda value: value.to_sparse()),
    "'exp_avg' must be a tensor": replace_state("exp_avg", lambda value: 0.0),
    "'exp_avg' has elements that overlap": replace_state(
        "exp_avg", lambda value: value[:1].expand_as(value)
    ),
    "'step' has shape": replace_state("step", lambda value: value.repeat(2)),
    "'step' must be a single number": replace_state("step", lambda value: "3"),
    "lacks \\['exp_avg_sq'\\]": lambda param, state: state.pop("exp_avg_sq"),
    "'exp_avg_sq' overlaps in memory with state 'exp_avg'": lambda param, state: state.update(
        exp_avg_sq=state["exp_avg"]
    ),
    "'exp_avg' overlaps in memory with the gradient": lambda param, state: setattr(
        param, "grad", state["exp_avg"]
    ),
    "inference mode": replace_state("exp_avg", torch.inference_mode()(torch.clone)),
}


def two_groups(device):
    first, good, bad = make_params(device, shapes=[(4, 3)] * 3)
    groups = [{"params": [("first", first)]}, {"params": [("good", good), ("bad", bad)], "lr": 0.1}]
    optimizer = fused_optim.Adam(groups)
    train(optimizer, steps=2)
    return optimizer, bad


@pytest.mark.parametrize("cause", FAULTS)
def test_fault_in_the_last_group(cause, device):
    optimizer, bad = two_groups(device)
    before, good_state = snapshot(optimizer), dict(optimizer.state[bad])
    FAULTS[cause](bad, optimizer.state[bad])
    with pytest.raises(
        RuntimeError, match=rf"'bad' \(param_groups\[1\]\['params'\]\[1\]\): .*{cause}"
    ):
        optimizer.step()
    optimizer.state[bad] = good_state
    assert_identical(snapshot(optimizer), before)


def test_state_on_another_device(device):
    optimizer, bad = two_groups(device)
    state = optimizer.state[bad]
    state["exp_avg"] = state["exp_avg"].to("cpu" if device.type == "cuda" else "meta")
    with pytest.raises(RuntimeError, match=r"'bad'.*'exp_avg' is on (cpu|meta)"):
        optimizer.step()


def test_freed_storage(device):
    optimizer, bad = two_groups(device)
    bad.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"'bad'.*gradient reaches past the end of its storage"):
        optimizer.step()


@every_optimizer
def test_failed_first_step_makes_no_state(case, device):
    params = make_params(device, shapes=[(4, 3)] * 2)
    optimizer = case.ours(params)
    set_grads(params)
    params[1].grad.data = params[1].grad[:2]
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="gradient has shape"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "views",
    [lambda x: (x[:5], x[4:]), lambda x: (x[::2], x[2::3]), lambda x: (x, x[3:4])],
    ids=["ranges", "strides", "inside"],
)
def test_overlapping_parameters(views, device):
    memory = torch.zeros(12, device=device)
    params = views(memory)
    set_grads(params)
    with pytest.raises(RuntimeError, match=r"\[1\]: .*overlaps in memory with parameter .*\[0\]"):
        fused_optim.SGD(params).step()
    assert not memory.any()


def test_parameter_listed_twice():
    (param,) = make_params(shapes=[(3,)])
    set_grads([param])
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = fused_optim.SGD([param, param])
    with pytest.raises(RuntimeError, match=r"\[1\]: list each weight once"):
        optimizer.step()


def test_overlap_that_comes_from_new_strides_alone():
    memory = torch.zeros(8)
    param = memory.as_strided((2, 2), (4, 2))
    param.grad = torch.ones(2, 2)
    optimizer = fused_optim.SGD([param])
    optimizer.step()
    param.as_strided_((2, 2), (3, 3))
    with pytest.raises(RuntimeError, match="elements that overlap"):
        optimizer.step()


def test_integer_parameter():
    param = Parameter(torch.ones(3, dtype=torch.int32), requires_grad=False)
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="the parameter has dtype int"):
        fused_optim.SGD([param]).step()


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        ("fast", TypeError, "'lr' must be a number"),
        (None, ValueError, "no value for 'lr'"),
        (torch.ones(2), RuntimeError, "lr must be a dense tensor of one"),
    ],
)
def test_bad_hyperparameter(value, error, cause):
    optimizer, _ = two_groups("cpu")
    before = snapshot(optimizer)
    optimizer.param_groups[1]["lr"] = value
    with pytest.raises(error, match=cause):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_unknown_argument():
    with pytest.raises(TypeError, match="unexpected keyword argument 'learning_rate'"):
        fused_optim.Adam(make_params(), learning_rate=1)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_complex_parameter_gets_the_error_of_torch(name):
    def message(optim):
        with pytest.raises(RuntimeError) as error:
            train(getattr(optim, name)(make_params(dtype=torch.complex64, shapes=[(2, 2)])))
        return str(error.value)

    assert message(fused_optim) == message(torch.optim)
