"""One sum for each row, and a sparse step that touches no other rows."""

import pytest
import torch
from torch.testing import assert_close

import fused_optim
from cases import Case
from helpers import assert_identical, assert_matches, clones, make_params, snapshot, train, twins
from sparse_grads import sparse_grad

CASE = Case("RowwiseAdagrad", {"lr": 0.1, "weight_decay": 0.1})


def test_the_formula_by_hand():
    table = torch.nn.Parameter(torch.ones(3, 2, dtype=torch.float64))
    table.grad = torch.tensor([[1.0, 7.0], [0.0, 0.0], [0.0, 0.0]], dtype=torch.float64)
    optimizer = fused_optim.RowwiseAdagrad([table], lr=0.5, eps=5.0, weight_decay=0.2)
    optimizer.step()
    assert optimizer.state[table]["sum"].tolist() == [[25.0], [0.0], [0.0]]
    assert_close(table.tolist(), [[0.85, 0.55], [1.0, 1.0], [1.0, 1.0]])


# Rows that share a tile, fill one, and cross tiles and chunks.
SHAPES = [(700, 3), (300, 64), (40, 1024), (9, 2500), (3, 20000), (30, 4, 200), (50, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_dense_rows_of_any_length(dtype, device):
    params = make_params(device, dtype, SHAPES)
    ours, oracle = CASE.ours(params), CASE.oracle(twins(params))
    train(ours, oracle, steps=3)
    assert_matches(ours, oracle)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sparse_rows_of_any_length_with_repeats(dtype, device):
    params = make_params(device, dtype, SHAPES)
    sparse, dense = CASE.ours(params), CASE.ours(copies := clones(params))
    for _ in range(3):
        for param, twin in zip(params, copies, strict=True):
            param.grad = sparse_grad(param, torch.randint(len(param), (len(param),)))
            twin.grad = param.grad.to_dense()
        sparse.step()
        dense.step()
    assert_close(snapshot(sparse), snapshot(dense))


def test_absent_elements_decay_with_their_row(device):
    params = make_params(device, shapes=[(9, 20), (3, 5, 8)])
    sparse, dense = CASE.ours(params), CASE.ours(copies := clones(params))
    for param, twin in zip(params, copies, strict=True):
        twin.grad = torch.randn_like(param).relu()
        twin.grad[1] = 0
        param.grad = twin.grad.to_sparse()
    sparse.step()
    dense.step()
    assert_close(snapshot(sparse), snapshot(dense))


def test_absent_rows_are_not_written(device):
    """Any arithmetic would make a signalling NaN quiet."""
    (table,) = make_params(device, shapes=[(100, 16)])
    optimizer = CASE.ours([table])
    table.grad = sparse_grad(table, [7, 3, 7])
    optimizer.step()
    absent = [row for row in range(100) if row not in (3, 7)]
    arrays = [each.detach().view(torch.int32) for each in (table, optimizer.state[table]["sum"])]
    for bits in arrays:
        bits[absent] = 0x7F800001
    optimizer.step()
    assert all((bits[absent] == 0x7F800001).all() for bits in arrays)
    assert table[[3, 7]].isfinite().all()


def test_the_same_bits_for_any_thread_count(threads):
    params = make_params(shapes=[(3000, 100), (30, 5000)])
    runs = [CASE.ours(each) for each in (params, clones(params))]
    for count, optimizer in zip((1, 3), runs, strict=True):
        threads(count)
        torch.manual_seed(1)
        train(optimizer, steps=2)
    assert_identical(*map(snapshot, runs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_state_is_one_float32_for_each_row(dtype):
    train(optimizer := CASE.ours(params := make_params("cpu", dtype, [(100, 64)])))
    arrays = [each for each in optimizer.state[params[0]].values() if each.dim()]
    assert [(each.shape, each.dtype) for each in arrays] == [((100, 1), torch.float32)]
