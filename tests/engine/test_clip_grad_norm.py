"""fused_optim.clip_grad_norm_ against torch's."""

import pytest
import torch
from torch.testing import assert_close

from fused_optim import SGD, clip_grad_norm_, step_in_backward
from helpers import assert_identical, clones, make_params, set_grads
from ranks import two_ranks
from sparse_grads import sparse_grad


def grads(params):
    return [param.grad for param in params]


@pytest.mark.parametrize("max_norm", [0, 2.5, 1e6, torch.inf])
@pytest.mark.parametrize("norm_type", [2, 1, torch.inf])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64], ids=str
)
def test_same_norm_and_gradients(max_norm, norm_type, dtype, device):
    params = make_params(device, dtype, [(3, 5), (64,), (), (17, 67), (2,)])
    set_grads(params, copies := clones(params), skip=(4,))
    params[0].grad = params[0].grad.t().contiguous().t()
    assert_close(
        clip_grad_norm_(iter(params), max_norm, norm_type),
        torch.nn.utils.clip_grad_norm_(copies, max_norm, norm_type),
    )
    assert_close(grads(params), grads(copies))


def test_one_tensor_and_none():
    (param,) = make_params(shapes=[(4,)])
    assert clip_grad_norm_(param, 1) == 0
    param.grad = torch.full((4,), 1e20)
    assert clip_grad_norm_(param, 1).item() == pytest.approx(2e20)
    assert param.grad.tolist() == pytest.approx([0.5] * 4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite(bad, device):
    params = make_params(device)
    set_grads(params, copies := clones(params))
    params[1].grad[0] = copies[1].grad[0] = bad
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 1, error_if_nonfinite=True)
    assert_identical(grads(params), grads(copies))
    assert_identical(clip_grad_norm_(params, 1), torch.nn.utils.clip_grad_norm_(copies, 1))
    assert_identical(grads(params), grads(copies))


def test_gradients_that_autograd_made_in_the_same_memory():
    a, b = make_params(shapes=[(4,), (4,)])
    ((a.view(2, 2) + b.view(2, 2)) * torch.ones(2, 2)).sum().backward()
    assert a.grad.data_ptr() == b.grad.data_ptr()
    assert clip_grad_norm_([a, b], 2**0.5).item() == pytest.approx(8**0.5)
    assert a.grad.tolist() == b.grad.tolist() == pytest.approx([0.5] * 4, rel=1e-5)


def test_a_gradient_whose_storage_was_freed_is_refused():
    param = torch.ones(100_000)
    param.grad = torch.ones_like(param)
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="reaches past the end of its storage"):
        clip_grad_norm_([param], 1.0)


@pytest.mark.parametrize("norm_type", [2, torch.inf])
def test_sparse_gradients_with_repeated_rows_equal_dense_ones(norm_type):
    params = make_params(shapes=[(5, 2), (3,)])
    set_grads(params, copies := clones(params))
    params[0].grad = sparse_grad(params[0], [1, 3, 1])
    copies[0].grad = params[0].grad.to_dense()
    assert_close(clip_grad_norm_(params, 0.5, norm_type), clip_grad_norm_(copies, 0.5, norm_type))
    assert params[0].grad.is_sparse
    assert_close([grad.to_dense() for grad in grads(params)], grads(copies))


@pytest.mark.parametrize("norm_type", [2, 1])
def test_compiles_into_one_graph(norm_type):
    params = make_params()
    set_grads(params, copies := clones(params))
    clip = torch.compile(
        lambda: clip_grad_norm_(params, 0.5, norm_type), fullgraph=True, backend="aot_eager"
    )
    assert_close(clip(), torch.nn.utils.clip_grad_norm_(copies, 0.5, norm_type))
    assert_close(grads(params), grads(copies))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_that_the_backward_pass_applied_are_refused(compiled):
    params = make_params()
    clip = torch.compile(clip_grad_norm_, backend="eager") if compiled else clip_grad_norm_
    with step_in_backward(SGD(params)):
        sum(param.sum() for param in params).backward()
        with pytest.raises(RuntimeError, match="already applied the gradients"):
            clip(params, 1.0)


def clip_flat_shards():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=torch.device("cpu"))
    model(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match="wrapper's clip_grad_norm_"):
        clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.xdist_group("ranks")
def test_the_norm_of_one_ranks_flat_shards_is_refused():
    two_ranks().run(clip_flat_shards)
