"""`multi_tensor_applier` and the functions of `amp_C`."""

import pytest
import torch
from torch.testing import assert_close

from fused_optim.apex import FusedAdagrad, amp_C, multi_tensor_applier
from helpers import HALVES, SHAPES, assert_identical, clones, make_params, set_grads

DTYPES = [torch.float32, torch.float64, *HALVES]


def make_tensors(device, dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype) for shape in SHAPES]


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


def test_empty_lists(flag):
    total, each = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [[]], True)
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
    twins, sums = clones(params), [torch.zeros_like(param) for param in params]
    optimizer = FusedAdagrad(twins, 0.1, 0.01, 0.2, adagrad_w_mode=mode)
    for _ in range(3):
        set_grads(params, twins)
        optimizer.step()
        lists = [[param.grad for param in params], params, sums]
        multi_tensor_applier(amp_C.multi_tensor_adagrad, flag, lists, 0.1, 0.01, mode, 0.2)
    assert_identical(params, twins)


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


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda f, x, y: (amp_C.multi_tensor_scale, f, [x], 2.0), r"\[inputs, outputs\]"),
        (lambda f, x, y: (amp_C.multi_tensor_l2norm, f, x[:1]), r"\[tensors\]"),
        (lambda f, x, y: (amp_C.multi_tensor_scale, f, [x, y[:2]], 2.0), "7 inputs, 2 outputs"),
        (lambda f, x, y: (amp_C.multi_tensor_scale, None, [x, y], 2.0), "flag"),
        (lambda f, x, y: (amp_C.multi_tensor_scale, f, [x, y[::-1]], 2.0), "shape"),
        (lambda f, x, y: (amp_C.multi_tensor_adagrad, f, [x, y, x], 1, 1, 2, 0), "mode"),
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
