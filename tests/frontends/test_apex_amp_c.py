"""`multi_tensor_applier` and the functions of `amp_C`."""

import pytest
import torch
from torch.testing import assert_close

from apex_cases import LR, Oracle
from fused_optim.apex import FusedAdagrad, FusedAdam, amp_C, multi_tensor_applier
from helpers import (
    HALVES,
    SHAPES,
    assert_identical,
    clones,
    make_params,
    params_of,
    set_grads,
    train,
    twins,
)

DTYPES = [torch.float32, torch.float64, *HALVES]


def make_tensors(device, dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype) for shape in SHAPES]


def zeros(tensors):
    return [torch.zeros_like(tensor) for tensor in tensors]


@pytest.fixture
def flag(device):
    return torch.zeros(1, dtype=torch.int32, device=device)


def test_the_applier_calls_any_function_as_apex_does():
    assert multi_tensor_applier.available
    assert multi_tensor_applier(lambda *args: args, "flag", [], 3) == (65536, "flag", [], 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("per_tensor", [False, True])
def test_l2norm(dtype, per_tensor, device, flag):
    tensors = make_tensors(device, dtype)
    tensors += [tensors[0], tensors[5].T[::2]]
    total, each = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [tensors], per_tensor)
    wide = torch.promote_types(dtype, torch.float32)
    expected = torch.stack([tensor.double().norm() for tensor in tensors]).to(wide)
    assert_close(total, expected.norm().reshape(1))
    assert_close(each, expected if per_tensor else expected[:0])
    assert flag == 0


@pytest.mark.parametrize("per_tensor", [False, True])
def test_empty_lists(per_tensor, flag):
    total, each = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [[]], per_tensor)
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [[], []], 2.0)
    assert (total.tolist(), each.tolist(), flag.item()) == ([0], [], 0)


@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_scale_converts_and_overwrites(source, target, device, flag):
    inputs = make_tensors(device, source)
    outputs = [torch.full_like(each, torch.nan, dtype=target) for each in inputs]
    expected = [(each.double() / 4).to(target) for each in inputs]
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [inputs, outputs], 0.25)
    assert_identical(outputs, expected)
    assert flag == 0


def test_clipping_in_place_by_a_tensor(device, flag):
    grads = make_tensors(device)
    norm, _ = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [grads], False)
    expected = [grad * (2 / norm[0]) for grad in grads]
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [grads, grads], 2 / norm)
    assert_close(grads, expected)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, 3e38])
@pytest.mark.parametrize("function", ["l2norm", "scale"])
def test_the_flag_is_set_by_what_is_not_finite(value, function, device, flag):
    tensors = make_tensors(device)
    tensors[5][-1, -1] = value
    if function == "l2norm":
        multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [tensors], False)
    else:
        expected = [tensor / 2 for tensor in tensors]
        multi_tensor_applier(amp_C.multi_tensor_scale, flag, [tensors, tensors], 0.5)
        assert_identical(tensors, expected)
    assert flag == (value != 3e38)


def test_a_flag_that_is_set_stays_set(device, flag):
    multi_tensor_applier(amp_C.multi_tensor_l2norm, flag.fill_(1), [make_tensors(device)], False)
    assert flag == 1


@pytest.mark.parametrize("mode", [0, 1])
def test_adagrad_is_the_step_of_its_class(mode, device, flag):
    params = make_params(device)
    others, sums = clones(params), zeros(params)
    optimizer = FusedAdagrad(others, 0.1, 0.01, 0.2, adagrad_w_mode=mode)
    for _ in range(3):
        set_grads(params, others)
        optimizer.step()
        lists = [[param.grad for param in params], params, sums]
        multi_tensor_applier(amp_C.multi_tensor_adagrad, flag, lists, 0.1, 0.01, mode, 0.2)
    assert_identical(params, others)


def test_adagrad_sums_in_bfloat16_keep_growing_evenly(device, flag):
    grad, param, total = (
        torch.full((2048,), x, device=device).bfloat16() for x in (1.0, 0.0, 512.0)
    )
    for _ in range(200):  # each adds a quarter of the last place
        multi_tensor_applier(
            amp_C.multi_tensor_adagrad, flag, [[grad], [param], [total]], 0, 0, 0, 0
        )
    assert total.float().mean().item() == pytest.approx(712, abs=5)
    assert total.float().std() < 50


def follow(name, options, device, call):
    """`call(step, grads, params)` against the class's formula. The gradients must not change."""
    params = make_params(device)
    oracle = Oracle(name, twins(params), lr=LR, weight_decay=0.1, **options)
    for step in range(1, 4):
        set_grads(params, params_of(oracle))
        grads = [param.grad.clone() for param in params]
        call(step, grads, params)
        oracle.step()
        assert_identical(grads, [param.grad for param in params])
    assert_close([p.double().cpu() for p in params], params_of(oracle), rtol=2e-5, atol=2e-5)
    return params


BETAS = {"betas": (0.5, 0.8), "eps": 0.1}


@pytest.mark.parametrize("mode", [0, 1])
def test_adam(mode, device, flag):
    moments = [zeros(make_tensors(device)) for _ in range(2)]

    def call(step, *lists):
        arguments = (LR, 0.5, 0.8, 0.1, step, mode, 1 - mode, 0.1)
        multi_tensor_applier(amp_C.multi_tensor_adam, flag, [*lists, *moments], *arguments)

    follow("FusedAdam", BETAS | {"adam_w_mode": mode, "bias_correction": 1 - mode}, device, call)


@pytest.mark.parametrize(("mode", "limit"), [(0, 2.0), (1, 1e3)])
def test_lamb(mode, limit, device, flag):
    moments = [zeros(make_tensors(device)) for _ in range(2)]

    def call(step, *lists):
        norm, _ = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, lists[:1], False)
        arguments = (LR, 0.5, 0.8, 0.1, step, 1, 0.1, 1 - mode, mode, norm, limit)
        multi_tensor_applier(amp_C.multi_tensor_lamb, flag, [*lists, *moments], *arguments)

    options = {"adam_w_mode": mode, "grad_averaging": 1 - mode, "max_grad_norm": limit}
    follow("FusedLAMB", BETAS | options, device, call)


@pytest.mark.parametrize(("mode", "norm_type"), [(0, 2), (1, 0)])
def test_novograd(mode, norm_type, device, flag):
    moments, norms = zeros(make_tensors(device)), torch.zeros(len(SHAPES), device=device)

    def call(step, *lists):
        arguments = (norms, LR, 0.5, 0.8, 0.1, step, 1, 0.1, 1, mode, norm_type)
        multi_tensor_applier(amp_C.multi_tensor_novograd, flag, [*lists, moments], *arguments)

    options = {"reg_inside_moment": not mode, "norm_type": norm_type, "init_zero": True}
    follow("FusedNovoGrad", BETAS | options, device, call)


@pytest.mark.parametrize(
    ("momentum", "dampening", "nesterov", "after"), [(0, 0, 0, 0), (0.9, 0.3, 0, 1), (0.8, 0, 1, 0)]
)
def test_sgd_scales_copies_and_obeys_the_flag(momentum, dampening, nesterov, after, device, flag):
    buffers, copies = make_tensors(device), make_tensors(device, torch.float16)

    def call(step, grads, params):
        lists = [[grad * 4 for grad in grads], params, buffers, copies]
        arguments = (0.1, momentum, dampening, LR, nesterov, step == 1, after, 0.25)
        for skips in (1, 0):
            multi_tensor_applier(amp_C.multi_tensor_sgd, flag.fill_(skips), lists, *arguments)

    options = dict(momentum=momentum, dampening=dampening, nesterov=nesterov)
    params = follow("FusedSGD", options | {"wd_after_momentum": after}, device, call)
    assert_identical(copies, [param.half() for param in params])


def test_a_function_with_a_count_rounds_stochastically(flag, device):
    grad, param = (torch.ones(4096, dtype=torch.bfloat16, device=device) for _ in range(2))
    lists = [[grad], [param], zeros([grad.float()]), zeros([grad.float()])]
    for step in range(1, 101):
        multi_tensor_applier(
            amp_C.multi_tensor_adam, flag, lists, 1e-4, 0.9, 0.99, 0, step, 1, 1, 0
        )
    assert param.float().mean().item() == pytest.approx(0.99, abs=5e-4)


@pytest.mark.parametrize(("checked", "flagged"), [(0, 0), (1, 1), (-1, 1)])
@pytest.mark.parametrize("target", [0, 1, 2], ids=["into x", "into y", "apart"])
def test_axpby(target, checked, flagged, device, flag):
    lists = [
        make_tensors(device, dtype) for dtype in (torch.float16, torch.float32, torch.bfloat16)
    ]
    xs, ys, outputs = *lists[:2], lists[target]
    ys[1][0] = torch.inf
    expected = [
        (2 * x.double() - y.double() / 4).to(outputs[0].dtype) for x, y in zip(xs, ys, strict=True)
    ]
    multi_tensor_applier(amp_C.multi_tensor_axpby, flag, [xs, ys, outputs], 2.0, -0.25, checked)
    assert_close(outputs, expected)
    assert flag == flagged


def test_a_subclass_may_step_by_the_functions_as_fairseq_does():
    class Own(FusedAdam):
        def step(self):
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                params = group["params"]
                moments = [
                    [self.state[p].setdefault(key, torch.zeros_like(p)) for p in params]
                    for key in ("exp_avg", "exp_avg_sq")
                ]
                multi_tensor_applier(
                    self.multi_tensor_adam,
                    self._dummy_overflow_buf,
                    [[p.grad for p in params], [p.data for p in params], *moments],
                    *(group["lr"], *group["betas"], group["eps"], group["step"]),
                    *(self.adam_w_mode, group["bias_correction"], group["weight_decay"]),
                )

    params = make_params()
    own, plain = Own(params, weight_decay=0.1), FusedAdam(clones(params), weight_decay=0.1)
    train(own, plain, steps=3)
    assert_identical(params, params_of(plain))
    assert_identical(own.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda f, x, y: (amp_C.multi_tensor_scale, f, [x], 2.0), r"\[inputs, outputs\]"),
        (lambda f, x, y: (amp_C.multi_tensor_l2norm, f, x[:1]), r"\[tensors\]"),
        (lambda f, x, y: (amp_C.multi_tensor_scale, f, [x, y[:2]], 2.0), "7 inputs, 2 outputs"),
        (lambda f, x, y: (amp_C.multi_tensor_scale, None, [x, y], 2.0), "flag"),
        (lambda f, x, y: (amp_C.multi_tensor_scale, f, [x, y[::-1]], 2.0), "shape"),
        (lambda f, x, y: (amp_C.multi_tensor_adagrad, f, [x, y, x], 1, 1, 2, 0), "mode"),
        (lambda f, x, y: (amp_C.multi_tensor_axpby, f, [x, x[::-1], y], 1, 1, 0), "one shape"),
        (lambda f, x, y: (amp_C.multi_tensor_axpby, f, [x, x, y], 1, 1, 2), "arg_to_check"),
        (lambda f, x, y: (amp_C.multi_tensor_adam, f, [x, y, x, x], *[0] * 8), "from 1"),
        (lambda f, x, y: (amp_C.multi_tensor_sgd, f, [x, y, x, x[::-1]], *[1] * 8), "one shape"),
        (lambda f, x, y: (amp_C.multi_tensor_novograd, f, [x, y, x], f, *[1] * 10), "7 norms"),
    ],
)
def test_bad_input_changes_nothing(call, text):
    flag, inputs, outputs = (
        torch.zeros(1, dtype=torch.int32),
        make_tensors("cpu"),
        make_tensors("cpu"),
    )
    inputs[0][0, 0] = torch.inf
    before = [each.clone() for each in outputs]
    with pytest.raises((ValueError, RuntimeError), match=text):
        multi_tensor_applier(*call(flag, inputs, outputs))
    assert_identical(outputs, before)
    assert flag == 0
