"""The same results as the oracle, for every option and dtype."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from cases import CASES, every_case, every_optimizer
from helpers import (
    HALVES,
    assert_identical,
    assert_matches,
    assert_within_one_ulp,
    clones,
    make_params,
    seeded,
    set_grads,
    snapshot,
    train,
    twins,
    widened,
)


@every_case
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)
def test_many_steps(case, dtype, device):
    if dtype.is_complex and not case.takes_complex:
        with pytest.raises(RuntimeError, match="does not support complex"):
            train(case.ours(make_params(device, dtype)))
        return
    params = make_params(device, dtype)
    ours, oracle = case.ours(params), case.oracle(twins(params))
    train(ours, oracle, steps=25)
    assert_matches(ours, oracle)


@every_case
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_16_bit_step_is_within_one_ulp(case, dtype, device):
    params = make_params(device, dtype)
    ours, oracle = case.ours(params), case.oracle(wide := twins(params))
    for _ in range(7):
        train(ours, oracle)
        for param, twin in zip(params, wide, strict=True):
            assert_within_one_ulp(param, twin, "param")
            twin.data = widened(param)
            for key, value in oracle.state[twin].items():
                if key != "step":
                    assert_within_one_ulp(ours.state[param][key], value, key)
                    value.copy_(ours.state[param][key])


@every_optimizer
def test_groups_with_mixed_dtypes_and_devices(case, device):
    dtypes = [torch.float64, torch.bfloat16, torch.float32, torch.float16, torch.float32]
    params = [
        make_params(place, dtype, [(9, 5)])[0] for dtype in dtypes for place in (device, "cpu")
    ]
    alone = clones(params)
    rates = [0.01] * 7 + [0.03] * 3
    ours = case.ours(
        [{"params": params[:7], "lr": 0.01}, {"params": []}, {"params": params[7:], "lr": 0.03}]
    )
    singles = [case.ours([param], lr=lr) for param, lr in zip(alone, rates, strict=True)]
    for _ in range(3):
        set_grads(params, alone)
        for optimizer in (ours, *singles):
            optimizer.step()
    assert_identical(params, alone)


@every_optimizer
def test_each_parameter_counts_its_own_steps(case, device):
    params = make_params(device, torch.float64)
    ours, oracle = case.ours(params), case.oracle(twins(params))
    for skip in [(0, 1), (1,), (), (0, 4), range(7), ()]:
        train(ours, oracle, skip=skip)
        assert_matches(ours, oracle)


@every_optimizer
@pytest.mark.parametrize("lr_dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_tensor_lr_is_read_at_every_step(case, lr_dtype, device):
    params = make_params(device, torch.float64)
    lr = torch.tensor([2**-6], dtype=lr_dtype, device=device)
    ours, oracle = case.ours(params, lr=lr), case.oracle(twins(params), lr=2**-6)
    for _ in range(3):
        train(ours, oracle)
        lr /= 2
        oracle.param_groups[0]["lr"] /= 2
    assert_matches(ours, oracle)


@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
    ],
    ids=str,
)
def test_gradient_of_another_dtype(case, dtype, grad_dtype, device):
    params = make_params(device, dtype)
    plain = clones(params)
    set_grads(params, plain)
    for param, twin in zip(params, plain, strict=True):
        twin.grad.copy_(twin.grad.bfloat16())
        param.grad = None
        param.grad_dtype = grad_dtype
        param.grad = twin.grad.to(grad_dtype)
    ours, expected = case.ours(params), case.ours(plain)
    ours.step()
    expected.step()
    (assert_close if case.takes_sums else assert_identical)(snapshot(ours), snapshot(expected))


@st.composite
def views(draw, shape):
    """A function that makes a view of this shape with some offset, order and gaps."""
    order = draw(st.permutations(range(len(shape))))
    gaps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    offset = draw(st.integers(0, 9))

    def view(values):
        strides, extent = [0] * len(shape), 1
        for dim in order:
            strides[dim] = extent * gaps[dim]
            extent = strides[dim] * max(shape[dim], 1)
        memory = values.new_full((offset + extent + 9,), 12345.0)
        return memory.as_strided(shape, strides, offset).copy_(values)

    return view


def untouched_outside(view):
    memory = view._base.clone()
    memory.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(12345.0)
    return bool((memory == 12345.0).all())


@seeded
@given(
    data=st.data(),
    case=st.sampled_from(CASES),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.complex128]),
)
def test_any_sizes_offsets_strides_and_missing_gradients(data, case, dtype, device):
    assume(case.takes_complex or not dtype.is_complex)
    shapes = data.draw(
        st.lists(
            st.lists(st.integers(0, 14), max_size=3) | st.tuples(st.integers(0, 3000)),
            min_size=1,
            max_size=5,
        )
    )
    params = [
        data.draw(views(tuple(param.shape)))(param.detach())
        for param in make_params(device, dtype, shapes)
    ]
    ours, oracle = case.ours(params), case.oracle(wide := twins(params))
    for _ in range(3):
        set_grads(params, wide, skip=data.draw(st.sets(st.integers(0, 4))))
        for param in params:
            if param.grad is not None:
                param.grad = data.draw(views(tuple(param.shape)))(param.grad)
        ours.step()
        oracle.step()
    assert_matches(ours, oracle)
    assert all(untouched_outside(param) for param in params)
