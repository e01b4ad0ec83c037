"""The apex classes against float64 transcriptions of apex's formulas."""

import contextlib
import copy
import inspect
import itertools
import sys

import pytest
import torch

import fused_optim
from apex_cases import FORMULAS, LR, Oracle, every_case, every_class, everything, grouped, make
from fused_optim import apex
from helpers import (
    HALVES,
    assert_identical,
    assert_matches,
    assert_within_one_ulp,
    clones,
    make_params,
    params_of,
    set_grads,
    train,
    twins,
)

# Results


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_follows_the_formula_while_gradients_come_and_go(name, options, dtype, device):
    params = make_params(device, dtype)
    ours = make(name, grouped(params), options)
    oracle = Oracle(name, grouped(twins(params)), lr=LR, **options)
    for skip in [(1, 2, 3), (), (0, 5), (), ()]:
        train(ours, oracle, skip=skip)
        assert_matches(ours, oracle)


@every_case
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_steps_are_within_one_ulp(name, options, dtype, device):
    params = make_params(device, dtype)
    ours, oracle = make(name, params, options), Oracle(name, twins(params), lr=LR, **options)
    for _ in range(3):
        train(ours, oracle)
        for param, twin in zip(params, params_of(oracle), strict=True):
            assert_within_one_ulp(param, twin)
            twin.data.copy_(param)
            for key, value in oracle.state[twin].items():
                assert_within_one_ulp(ours.state[param][key], value, key)
                oracle.state[twin][key] = ours.state[param][key].to("cpu", torch.float64)


@pytest.mark.parametrize("name", ["FusedAdam", "FusedAdagrad"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_state_of_16_bit_parameters_is_float32(name, dtype):
    optimizer = make(name, make_params(dtype=dtype), {})
    train(optimizer)
    assert array_dtypes(optimizer) == {torch.float32}


def array_dtypes(optimizer):
    return {
        value.dtype for each in optimizer.state.values() for value in each.values() if value.ndim
    }


@every_class
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_updates_below_the_last_place_add_up_unless_turned_off(name, options, dtype):
    def distance(dtype, **storage):
        param = torch.ones(4096, dtype=dtype)
        lr = 2e-3 if name == "FusedNovoGrad" else 1e-4 if name == "FusedAdagrad" else 1e-5
        optimizer = getattr(apex, name)([param], lr=lr, **options, **storage)
        resumed = getattr(apex, name)([param], lr=lr, **options)
        resumed.load_state_dict(optimizer.state_dict())
        for _ in range(100):
            param.grad = torch.ones_like(param)
            resumed.step()
        return (1 - resumed.master_weight(param).double()).mean().item()

    exact = distance(torch.float32)
    assert distance(dtype) == pytest.approx(exact, rel=0.15)
    assert distance(dtype, master_weights=True) == pytest.approx(exact, rel=1e-3)
    assert distance(dtype, stochastic_rounding=False) == 0


@every_class
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8], ids=str)
def test_state_dtype(name, options, state_dtype):
    params = make_params(shapes=[(17, 67)])
    (start,) = clones(params)
    ours = make(name, params, options | {"state_dtype": state_dtype})
    plain = make(name, clones(params), options)
    train(ours, plain, steps=4)
    assert state_dtype in array_dtypes(ours) or array_dtypes(ours) == {torch.bfloat16}
    (expected,) = params_of(plain)
    assert (params[0] - expected).norm() < 0.1 * (expected - start).norm()
    resumed = make(name, clones(params), options)
    resumed.load_state_dict(copy.deepcopy(ours.state_dict()))
    train(ours, resumed, steps=2)
    assert_identical(everything(resumed), everything(ours))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_mixed_precision_lamb_trains_in_fp32_from_a_given_count(dtype):
    params = make_params(dtype=dtype)
    ours = apex.FusedMixedPrecisionLamb(params, LR, 5, reduced_precision_dtype=dtype)
    oracle = Oracle("FusedLAMB", twins(params), lr=LR, step=5)
    train(ours, oracle, steps=3)
    masters = [ours.master_weight(param).double() for param in params]
    torch.testing.assert_close(masters, params_of(oracle), rtol=1e-5, atol=1e-5)
    assert ours.param_groups[0]["step"].tolist() == [8]


@every_class
@pytest.mark.parametrize("calls_step", [False, True])
def test_stepping_in_backward_counts_as_step_does(name, options, calls_step):
    options = options | ({"max_grad_norm": None} if "lamb" in name.lower() else {})
    params = make_params()
    ours, plain = (make(name, grouped(each), options) for each in (params, clones(params)))
    with fused_optim.step_in_backward(ours):
        for first in (2, 0, 0):  # some get their first gradient late
            for optimizer in (ours, plain):
                sum(param.sin().sum() for param in params_of(optimizer)[first:]).backward()
                if calls_step or optimizer is plain:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=True)
    assert_identical(everything(ours), everything(plain))


@every_class
@pytest.mark.parametrize("steps", [0, 1])
def test_ctrl_c_at_any_point_leaves_a_whole_step_or_none(name, options, steps):
    def interrupted_at(point):
        torch.manual_seed(0)
        optimizer = make(name, grouped(make_params(shapes=[(2,)] * 4)), options)
        train(optimizer, steps=steps)
        set_grads(params_of(optimizer))
        events = itertools.count()

        def trace(frame, event, argument):
            if next(events) == point:
                raise KeyboardInterrupt
            return (
                trace
                if frame.f_code.co_filename.endswith(("_engine.py", "apex/_base.py"))
                else None
            )

        previous = sys.gettrace()
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.settrace(trace)
                optimizer.step()
            finally:
                sys.settrace(previous)
        return everything(optimizer), next(events)

    (before, _), (after, events) = interrupted_at(0), interrupted_at(-1)
    for point in range(events - 1, 0, -1):  # backwards, to the update itself
        result, _ = interrupted_at(point)
        if torch.equal(result["params"][0], before["params"][0]):
            assert_identical(result, before)
            break
        assert_identical(result, after)


@every_class
def test_gradients_are_left_alone_and_may_be_sparse(name, options, device):
    params = make_params(device, shapes=[(6, 5)])
    dense, sparse = make(name, params, options), make(name, clones(params), options)
    for rows in ([1, 4], [0, 4]):
        grad = torch.randn(6, 5).index_fill_(0, torch.tensor(rows), 0).to(device) * 10
        params[0].grad, params_of(sparse)[0].grad = grad.clone(), grad.to_sparse(1)
        dense.step()
        sparse.step()
        assert_identical(params[0].grad, grad)
    assert_matches(sparse, dense)


@pytest.mark.parametrize("capturable", [False, True])
def test_a_scheduler_drives_each_group(capturable):
    params = make_params()

    def groups(each):
        return [{"params": each[:3]}, {"params": each[3:]}]

    ours = apex.FusedAdam(groups(params), LR, capturable=capturable)
    oracle = Oracle("FusedAdam", groups(twins(params)), lr=LR)
    factors = [lambda step: 0.5**step, lambda step: 1 + step]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, factors) for each in (ours, oracle)]
    for _ in range(3):
        train(ours, oracle)
        for scheduler in schedulers:
            scheduler.step()
    assert_matches(ours, oracle)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("FusedAdam", {}), ("FusedAdam", {"capturable": True}), ("FusedMixedPrecisionLamb", {})],
)
def test_grad_scaler_skips_a_step_and_its_count(name, options, unscale, device):
    params = make_params(device)
    ours, oracle = make(name, params, options), Oracle(name, twins(params), lr=LR)
    scaler = torch.amp.GradScaler(device.type, init_scale=8.0)
    for overflows in (True, False, True, False):
        set_grads(params, params_of(oracle))
        for param in params:
            param.grad = scaler.scale(param.grad)
        if overflows:
            params[1].grad[3] = torch.inf
        else:
            oracle.step()
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        assert_matches(ours, oracle)
    assert ours.param_groups[0]["step"] == 2


@pytest.mark.gpu
def test_capturable_adam_counts_in_a_cuda_graph():
    params = make_params("cuda")
    ours, oracle = (
        apex.FusedAdam(params, LR, capturable=True),
        Oracle("FusedAdam", twins(params), lr=LR),
    )
    train(ours, oracle)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours.step()
    for _ in range(3):
        graph.replay()
        oracle.step()
    assert_matches(ours, oracle)


# The interface

SIGNATURES = {
    "FusedAdagrad": "lr=0.01 eps=1e-10 weight_decay=0.0 set_grad_none=True adagrad_w_mode=False",
    "FusedAdam": "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-08 adam_w_mode=True "
    "weight_decay=0.0 amsgrad=False set_grad_none=True capturable=False master_weights=False",
    "FusedSGD": "lr=None momentum=0 dampening=0 weight_decay=0 nesterov=False "
    "wd_after_momentum=False materialize_master_grads=True set_grad_none=False",
    "FusedLAMB": "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-06 weight_decay=0.01 "
    "amsgrad=False adam_w_mode=True grad_averaging=True set_grad_none=True max_grad_norm=1.0 "
    "use_nvlamb=False",
    "FusedNovoGrad": "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-08 weight_decay=0.0 "
    "amsgrad=False reg_inside_moment=False grad_averaging=True norm_type=2 init_zero=False "
    "set_grad_none=True",
    "FusedMixedPrecisionLamb": "lr=0.001 step=0 bias_correction=True betas=(0.9, 0.999) eps=1e-06 "
    "weight_decay=0.01 amsgrad=False adam_w_mode=True grad_averaging=True max_grad_norm=1.0 "
    "use_nvlamb=False reduced_precision_dtype=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_are_in_apex_order(name):
    _, *rest, _ = inspect.signature(getattr(apex, name)).parameters.values()
    assert " ".join(f"{each.name}={each.default}" for each in rest) == SIGNATURES[name]


@pytest.mark.parametrize("name", [name for name in FORMULAS if "set_grad_none" in SIGNATURES[name]])
@pytest.mark.parametrize(
    ("set_grad_none", "argument", "removed"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_zero_grad(name, set_grad_none, argument, removed):
    (param,) = make_params(shapes=[(3,)])
    set_grads([param])
    make(name, [param], {"set_grad_none": set_grad_none}).zero_grad(set_to_none=argument)
    assert param.grad is None if removed else param.grad.tolist() == [0, 0, 0]


def test_an_emptied_group_is_not_counted():
    params = make_params()
    optimizer = apex.FusedAdam(grouped(params))
    optimizer.param_groups[0]["params"] = []
    train(optimizer)
    assert [group["step"] for group in optimizer.param_groups] == [0, 1]


def test_closure_and_hooks_run_once():
    (param,) = make_params(shapes=[(3,)])
    optimizer, counts = apex.FusedAdam([param]), []
    optimizer.register_step_post_hook(lambda opt, *_: counts.append(opt.param_groups[0]["step"]))
    with torch.no_grad():
        assert optimizer.step(lambda: param.sum().backward() or 7.0) == 7.0
    assert counts == [1]


@pytest.mark.parametrize(
    ("name", "options", "error", "text"),
    [
        ("FusedAdam", {"amsgrad": True}, RuntimeError, "AMSGrad"),
        ("FusedLAMB", {"amsgrad": True}, RuntimeError, "AMSGrad"),
        ("FusedNovoGrad", {"amsgrad": True}, RuntimeError, "AMSGrad"),
        ("FusedAdam", {"betas": (0.9, 1.0)}, ValueError, "beta2"),
        ("FusedAdagrad", {"lr": -1}, ValueError, "lr"),
        ("FusedLAMB", {"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        ("FusedNovoGrad", {"norm_type": 1}, ValueError, "norm_type"),
        ("FusedAdam", {"ema_decay": 0.5}, TypeError, "main classes"),
        ("FusedAdam", {"state_type": 0}, TypeError, "state_type"),
        ("FusedMixedPrecisionLamb", {"step": -1}, ValueError, "step"),
        ("FusedMixedPrecisionLamb", {"reduced_precision_dtype": "half"}, ValueError, "float16"),
        ("FusedSGD", {}, ValueError, "needs lr"),
        ("FusedSGD", {"lr": 1, "momentum": -1}, ValueError, "momentum"),
        ("FusedSGD", {"lr": 1, "nesterov": True}, ValueError, "nesterov"),
    ],
)
def test_bad_arguments(name, options, error, text):
    with pytest.raises(error, match=text):
        getattr(apex, name)(make_params(), **options)


@every_class
@pytest.mark.parametrize("steps", [0, 2])
def test_a_step_that_raises_changes_nothing(name, options, steps):
    params = make_params()
    optimizer = make(name, grouped(params), options)
    train(optimizer, steps=steps)
    set_grads(params)
    params[4].grad.data = torch.ones(2)
    before = everything(optimizer)
    with pytest.raises(RuntimeError, match=r"param_groups\[1\]\['params'\]\[1\].*shape"):
        optimizer.step()
    assert_identical(everything(optimizer), before)
