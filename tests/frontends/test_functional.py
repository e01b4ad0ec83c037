"""The functional classes and functions against torch's, eager and scripted."""

import copy
import functools
import importlib
import inspect

import pytest
import torch
from torch.testing import assert_close

import fused_optim
from cases import CASES, Case
from functional_cases import CLASSES, every_class, every_class_case, grads_of, make, our_class
from fused_optim import functional
from helpers import (
    HALVES,
    as_reals,
    assert_identical,
    assert_matches,
    assert_within_one_ulp,
    clones,
    make_params,
    params_of,
    set_grads,
    tolerance,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit)")

FUNCTIONS = [name for name in functional.__all__ if name.islower() and name != "register"]


def torch_class(name):
    module = importlib.import_module(f"torch.distributed.optim.functional_{name.lower()}")
    return getattr(module, f"_Functional{name}")


def torch_function(name):
    return getattr(importlib.import_module(f"torch.optim.{name}"), name)


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    added = ("step", "stochastic_rounding")
    return [(each.name, each.kind, each.default) for each in parameters if each.name not in added]


FUNCTION_CASES = [case for case in CASES if case.name.lower() in FUNCTIONS and case.has_namesake]


def contents(optimizer, params):
    return copy.deepcopy([(param.detach(), optimizer.state.get(param, {})) for param in params])


# Classes


@pytest.mark.parametrize("name", CLASSES)
def test_classes_have_torch_signatures_and_attributes(name):
    assert arguments(our_class(name)) == arguments(torch_class(name))
    params = make_params()
    ours, theirs = our_class(name)(params), torch_class(name)(params)
    assert (ours.defaults, ours.param_group) == (theirs.defaults, theirs.param_group)
    assert ours.state.keys() == theirs.state.keys()


@every_class_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_classes_match_torch_while_gradients_come_and_go(case, dtype, device):
    params = make_params(device, dtype)
    wide = twins(params)
    ours, theirs = make(case, params), torch_class(case.name)(wide, **case.options)
    for skip in [(1, 3), (), (0, 5), range(7), ()]:
        set_grads(params, wide, skip=skip)
        ours.step(grads_of(params))
        # Torch's functional Adagrad fails on a None, so it is given only what has a gradient.
        theirs.param_group["params"] = [twin for twin in wide if twin.grad is not None]
        theirs.step(grads_of(theirs.param_group["params"]))
    for param, twin in zip(params, wide, strict=True):
        assert ours.state[param].keys() == theirs.state[twin].keys()
        actual, expected = (
            {key: as_reals(value) for key, value in {"param": each, **state[each]}.items()}
            for each, state in ((param, ours.state), (twin, theirs.state))
        )
        assert_close(actual, expected, **tolerance(dtype))


@every_class
@pytest.mark.parametrize("dtype", [*HALVES, torch.complex64], ids=str)
def test_other_dtypes_step_as_in_the_main_classes(case, dtype, device):
    params = make_params(device, dtype)
    case = Case(case.name, case.options | {"lr": 1 / 64})  # Rprop stores it in the state's dtype
    ours, main = make(case, params), case.ours(clones(params), stochastic_rounding=True)
    for _ in range(3):
        set_grads(params, params_of(main))
        ours.step(grads_of(params))
        main.step()
    for param, twin in zip(params, params_of(main), strict=True):
        assert_identical(param, twin)
        assert_identical(
            ours.state[param], {key: main.state[twin][key] for key in ours.state[param]}
        )


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_updates_below_the_last_place_add_up_unless_turned_off(name, dtype):
    options = {"lr": 2e-2 if name == "Adadelta" else 1e-4 if name == "Adagrad" else 2e-5}
    options |= {"step_sizes": (1e-6, 2e-5)} if name == "Rprop" else {}
    exact, ours, nearest = (torch.ones(4096, dtype=each) for each in (torch.float64, dtype, dtype))
    optimizers = {
        exact: torch_class(name)([exact], **options),
        ours: our_class(name)([ours], **options),
        nearest: our_class(name)([nearest], **options, stochastic_rounding=False),
    }
    for param, optimizer in optimizers.items():
        for _ in range(100):
            optimizer.step([torch.ones_like(param)])
    assert (1 - ours.double()).mean().item() == pytest.approx(1 - exact[0].item(), rel=0.1)
    assert (nearest == 1).all()


def test_a_slow_bfloat16_momentum_buffer_keeps_moving_evenly(device):
    (param,) = make_params(device, torch.bfloat16, [(2048,)])
    optimizer = functional.FunctionalSGD([param], lr=0.0, momentum=0.999)
    for value in [1.0] + [0.0] * 200:
        optimizer.step([torch.full_like(param, value)])
    buffer = optimizer.state[param]["momentum_buffer"].float()
    assert buffer.mean().item() == pytest.approx(0.999**200, abs=0.005)
    assert buffer.std() < 0.05


@every_class
def test_step_param_on_an_empty_optimizer_equals_step(case, device):
    params = make_params(device)
    others = clones(params)
    whole, single = make(case, params), make(case, [], _allow_empty_param_list=True)
    for skip in [(), (1,), ()]:
        set_grads(params, others, skip=skip)
        whole.step(grads_of(params))
        for param in others:
            single.step_param(param, param.grad)
    assert_identical(contents(single, others), contents(whole, params))


@every_class
def test_sparse_gradients_equal_dense_ones(case, device):
    (param,) = make_params(device, shapes=[(6, 5)])
    (other,) = clones([param])
    dense, sparse = make(case, [param]), make(case, [other])
    for rows in ([1, 4], [0, 4]):
        grad = torch.randn(6, 5).index_fill_(0, torch.tensor(rows), 0).to(device)
        dense.step([grad])
        sparse.step([grad.to_sparse(1)])
    assert_close(contents(sparse, [other]), contents(dense, [param]))


@every_class
@pytest.mark.parametrize("steps", [0, 1])
def test_bad_gradients_change_nothing(case, steps):
    params = make_params()
    optimizer = make(case, params)
    set_grads(params)
    for _ in range(steps):
        optimizer.step(grads_of(params))
    before = contents(optimizer, params)
    with pytest.raises(ValueError, match="7 parameters, but gradients has 6"):
        optimizer.step(grads_of(params)[1:])
    with pytest.raises(RuntimeError, match="shape"):
        optimizer.step([*grads_of(params)[:-1], torch.ones(2)])
    assert_identical(contents(optimizer, params), before)


@pytest.mark.parametrize("name", CLASSES)
def test_an_empty_list_or_a_negative_lr_is_refused(name):
    with pytest.raises(ValueError, match="empty parameter list"):
        our_class(name)([])
    with pytest.raises(ValueError, match="Invalid lr"):
        our_class(name)(make_params(), lr=-1.0)


@pytest.mark.parametrize(
    ("name", "options"),
    [("Adam", {"betas": (0.9, 1.0)}), ("SGD", {"nesterov": True}), ("Rprop", {"etas": (1.0, 2.0)})],
)
def test_bad_options_are_refused(name, options):
    with pytest.raises(ValueError, match=next(iter(options))[:4]):
        our_class(name)(make_params(), **options)


def test_a_class_can_be_subclassed():
    class Doubled(functional.FunctionalSGD):
        def step(self, gradients):
            super().step([2 * grad for grad in gradients])

    param = torch.zeros(1)
    Doubled([param], lr=1.0).step([torch.ones(1)])
    assert param == -2


# Functions


def through(function, case, params, monkeypatch):
    """Torch's own class, with `function` in place of the one that it calls."""
    optimizer = case.oracle(params)
    name = "adam" if case.name == "AdamW" else case.name.lower()
    step = optimizer.step

    def call(*args, **kwargs):
        if case.name == "AdamW":
            del kwargs["decoupled_weight_decay"]
        function(*args, **kwargs)

    def patched_step():
        with monkeypatch.context() as patch:
            patch.setattr(importlib.import_module(f"torch.optim.{name}"), name, call)
            step()

    optimizer.step = patched_step
    return optimizer


def run_both(ours, oracle):
    for skip in [(1, 3), (), (0, 5), ()]:
        set_grads(params_of(ours), params_of(oracle), skip=skip)
        ours.step()
        oracle.step()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_have_torch_signatures(name):
    assert arguments(getattr(functional, name)) == arguments(torch_function(name))


@pytest.mark.parametrize(
    ("case", "scripted"),
    # A list that crosses into TorchScript is a copy, so sgd could not hand back new buffers.
    [(case, False) for case in FUNCTION_CASES]
    + [(case, True) for case in FUNCTION_CASES if case.name != "SGD"],
    ids=str,
)
def test_functions_stand_in_for_torch(case, scripted, device, monkeypatch):
    function = getattr(functional, case.name.lower())
    if scripted:
        function = torch.jit.script(function)
    params = make_params(device)
    ours, oracle = through(function, case, params, monkeypatch), case.oracle(twins(params))
    run_both(ours, oracle)
    assert_matches(ours, oracle)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_function_takes_16_bit_state(dtype, device):
    tensors = [torch.rand(99).add(0.5).to(device, dtype) for _ in range(3)]
    wide = [tensor.to("cpu", torch.float64) for tensor in tensors]
    options = dict(lr=0.1, alpha=0.5, eps=0.0, weight_decay=0.0, momentum=0.0, centered=False)
    for function, (p, g, v) in ((functional.rmsprop, tensors), (torch_function("rmsprop"), wide)):
        function([p], [g], [v], [], [], [torch.zeros(())], **options)
    for actual, expected in zip(tensors, wide, strict=True):
        assert_within_one_ulp(actual, expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_round_stochastically_unless_turned_off(name, monkeypatch):
    case = Case(
        next(case.name for case in FUNCTION_CASES if case.name.lower() == name), {"lr": 1e-4}
    )
    count = {"step": 1} if name == "sgd" else {}
    for options, moves in (({}, True), ({"stochastic_rounding": False}, False)):
        param = torch.nn.Parameter(torch.ones(1 << 16, dtype=torch.bfloat16))
        param.grad = torch.ones_like(param)
        function = functools.partial(getattr(functional, name), **count, **options)
        optimizer = through(function, case, [param], monkeypatch)
        optimizer.param_groups[0]["lr"] = 3e-2 if name == "adadelta" else 1e-4
        optimizer.step()
        assert (param != 1).any() == moves


ADAM = dict(
    amsgrad=False, beta1=0.5, beta2=0.75, lr=0.25, weight_decay=0.5, eps=0.125, maximize=False
)
SGD = dict(weight_decay=0.0, momentum=0.5, lr=1.0, dampening=0.5, nesterov=False, maximize=False)


def adam_lists(device="cpu", step_dtype=torch.float32):
    torch.manual_seed(1)
    arrays = [[torch.rand(5).to(device) for _ in range(2)] for _ in range(4)]
    return [*arrays, [], [torch.tensor(count, dtype=step_dtype) for count in (3, 7)]]


@pytest.mark.parametrize("scripted", [False, True])
def test_tensor_options_and_integer_counts_on_the_cpu(scripted, device):
    actual, expected = adam_lists(device, torch.int64), adam_lists(step_dtype=torch.int64)
    tensors = {key: torch.tensor(ADAM[key], device=device) for key in ("lr", "beta1", "beta2")}
    (torch.jit.script(functional.adamw) if scripted else functional.adamw)(
        *actual, **ADAM | tensors
    )
    torch_function("adamw")(*expected, **ADAM)
    assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("name", ["adam", "adamw", "adagrad"])
def test_loss_scale_and_overflow(name, device):
    def call(lists, **scaling):
        if name == "adagrad":
            options = dict(lr=0.1, weight_decay=0.5, lr_decay=0.1, eps=1.0, maximize=False)
            return functional.adagrad(*lists[:3], lists[-1], **scaling, **options)
        return getattr(functional, name)(*lists, **scaling, **ADAM)

    actual, expected = adam_lists(device), adam_lists(device)
    call(actual, found_inf=torch.ones((), device=device))
    assert_identical(actual, expected)
    torch._foreach_mul_(actual[1], 4)
    call(actual, grad_scale=torch.full((), 4.0, device=device))
    call(expected)
    assert_identical(actual, expected)


def test_sgd_after_a_skipped_first_step_starts_afresh(device):
    param, grad, buffers = torch.zeros(3, device=device), torch.ones(3, device=device), [None]
    for found_inf in (1.0, 0.0):
        found = torch.tensor(found_inf, device=device)
        functional.sgd([param], [grad], buffers, found_inf=found, **SGD)
    assert (param.tolist(), buffers[0].tolist()) == ([-1] * 3, [1] * 3)


@pytest.mark.parametrize(
    ("short", "options", "text"),
    [
        (1, {}, "2 parameters, but grads has 1"),
        (3, {}, "2 parameters, but the list of exp_avg_sq has 1"),
        (5, {}, "2 parameters, but the list of step has 1"),
        (4, {"amsgrad": True}, "max_exp_avg_sq has 0"),
        (4, {"differentiable": True}, "differentiable"),
    ],
)
def test_bad_lists_change_nothing(short, options, text):
    lists = adam_lists()
    with pytest.raises(ValueError, match=text):
        functional.adam(*lists[:short], lists[short][:1], *lists[short + 1 :], **ADAM | options)
    assert_identical(lists, adam_lists())


def test_a_scripted_call_without_a_required_number_changes_nothing():
    lists, options = adam_lists(), {key: ADAM[key] for key in ADAM.keys() - {"eps"}}
    with pytest.raises(torch.jit.Error, match="required keyword"):
        torch.jit.script(functional.adam)(*lists, **options)
    assert_identical(lists, adam_lists())


def test_register_covers_each_class_and_leaves_torch_alone():
    from torch.distributed.optim.utils import functional_optim_map

    functional.register()
    for name in CLASSES:
        assert functional_optim_map[getattr(fused_optim, name)] is our_class(name)
        assert functional_optim_map[getattr(torch.optim, name)] is torch_class(name)
