"""Sparse gradients give the result of the equal dense ones, and touch only what must change."""

import copy
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import Parameter
from torch.testing import assert_close

import fused_optim
from cases import CASES, Case, every_case, every_optimizer
from composed import ALL, STAGES
from helpers import (
    HALVES,
    assert_identical,
    assert_matches,
    clones,
    largest_allocation,
    make_params,
    params_of,
    seeded,
    snapshot,
    twins,
)
from scaling import either_way
from sparse_grads import sparse_grad


def densified(grad):
    """Not `to_dense`, which misreads some strided values."""
    if not grad.is_sparse:
        return grad.clone()
    dense = torch.zeros(grad.shape, dtype=grad.dtype)
    for index, values in zip(grad._indices().t().tolist(), grad._values().cpu(), strict=True):
        dense[tuple(index)] += values
    return dense.to(grad.device)


def step_both(sparse, dense, make_grad):
    for param, twin in zip(params_of(sparse), params_of(dense), strict=True):
        param.grad = make_grad(param)
        twin.grad = densified(param.grad)
    sparse.step()
    dense.step()


def assert_equal_runs(case, sparse, dense, exact=True):
    (assert_identical if exact and not case.takes_sums else assert_close)(
        snapshot(sparse), snapshot(dense)
    )


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES], ids=str)
def test_equals_dense(case, dtype, device):
    params = make_params(device, dtype, [(5, 3, 2)])
    sparse, dense = case.ours(params), case.ours(clones(params))
    for _ in range(5):
        step_both(sparse, dense, lambda param: sparse_grad(param, [0, 2, 4]))
    assert_equal_runs(case, sparse, dense)


@seeded
@given(data=st.data(), case=st.sampled_from(CASES), stages=st.sampled_from([{}, {}, ALL, *STAGES]))
def test_random_cases(data, case, stages, device):
    """Any rank, duplicates, empty gradients, strides, and gradients that change kind."""
    shapes = data.draw(
        st.lists(
            st.lists(st.integers(1, 9), min_size=1, max_size=4)
            | st.sampled_from([(4, 2500), (700, 3)]),
            min_size=1,
            max_size=3,
        )
    )
    dtype = (
        torch.complex128
        if case.takes_complex and "max_grad_value" not in stages and data.draw(st.booleans())
        else torch.float64
    )
    params = [
        Parameter(param.detach().transpose(0, -1)) if data.draw(st.booleans()) else param
        for param in make_params(device, dtype, shapes)
    ]

    def make_grad(param):
        dims, count = data.draw(st.integers(0, param.dim())), data.draw(st.integers(0, 12))
        indices = torch.stack([torch.randint(size, (count,)) for size in param.shape])[:dims]
        values = torch.randn(count, *param.shape[dims:], 2, dtype=dtype)[..., 0]
        grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True).to(
            param.device
        )
        return densified(grad) if data.draw(st.integers(0, 4)) == 0 else grad

    sparse, dense = case.ours(params, **stages), case.ours(clones(params), **stages)
    for _ in range(6):
        step_both(sparse, dense, make_grad)
    assert_equal_runs(case, sparse, dense, exact=False)


@every_optimizer
@pytest.mark.parametrize(
    "storage",
    [{"state_dtype": torch.int8}, {"master_weights": True}, {"stochastic_rounding": True}],
    ids=str,
)
def test_with_compact_storage(case, storage, device):
    params = make_params(device, torch.bfloat16, [(9, 24), (5, 3), (3, 1160)])
    sparse, dense = case.ours(params, **storage), case.ours(clones(params), **storage)
    for _ in range(3):
        step_both(sparse, dense, lambda param: sparse_grad(param, [2, 0, 2]))
    assert_equal_runs(case, sparse, dense) if not case.takes_sums else assert_close(
        params, params_of(dense)
    )


def test_muon(device):
    params = make_params(device, shapes=[(6, 4)])
    sparse, dense = fused_optim.Muon(params), fused_optim.Muon(clones(params))
    step_both(sparse, dense, lambda param: sparse_grad(param, [4, 1]))
    assert_identical(snapshot(sparse), snapshot(dense))


@pytest.mark.parametrize("count", [1, 3])
def test_many_entries_on_any_number_of_threads(count, threads):
    threads(count)
    params = make_params(shapes=[(5000, 48)])
    sparse, dense = fused_optim.Adagrad(params), fused_optim.Adagrad(clones(params))
    step_both(
        sparse, dense, lambda param: sparse_grad(param, (torch.rand(20000) ** 4 * 5000).long())
    )
    assert_identical(snapshot(sparse), snapshot(dense))


def test_duplicates_are_added_in_the_order_given(device):
    param = Parameter(torch.zeros(2, device=device))
    param.grad = torch.sparse_coo_tensor(
        [[1, 0, 1, 1, 1]], [1e8, 5, 1, -1e8, 1], (2,), check_invariants=True, device=device
    )
    fused_optim.SGD([param], lr=1).step()
    assert param.tolist() == [-5, -1]


NAMESAKES = [
    Case("SGD", {"lr": 0.1}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
    Case("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    Case("SparseAdam", {"lr": 0.1}),
    Case("SparseAdam", {"betas": (0.5, 0.7), "eps": 0.1, "maximize": True}),
]


@pytest.mark.parametrize("case", NAMESAKES, ids=str)
def test_results_and_checkpoints_of_torch(case, device):
    params = make_params(device, torch.float64, [(9, 4)])
    unbroken, current = case.oracle(wide := twins(params)), case.ours(params)
    for make in (case.oracle, case.ours, case.oracle, case.ours):
        for rows in ([3, 1, 3], [], [8, 1]):
            params[0].grad = sparse_grad(params[0], rows)
            wide[0].grad = params[0].grad.cpu().clone()
            current.step()
            unbroken.step()
        checkpoint, current = copy.deepcopy(current.state_dict()), make(params)
        current.load_state_dict(checkpoint)
    for state in unbroken.state.values():
        state.update(
            {key: value.to_dense() for key, value in state.items() if torch.is_tensor(value)}
        )
    assert_matches(current, unbroken)


@pytest.mark.parametrize("stages", [{"ema_decay": 0.5}, {"accumulation_steps": 2}], ids=str)
def test_sparse_adam_leaves_other_rows_under_any_stage(stages, device):
    (param,) = make_params(device, shapes=[(4, 3)])
    optimizer = fused_optim.SparseAdam([param], **stages)
    for row in (0, 0, 1, 2):
        if row == 1:
            before = param.detach().clone(), optimizer.state[param]["exp_avg"].clone()
        param.grad = (
            torch.ones_like(param).mul(torch.arange(4, device=device)[:, None] == row).to_sparse(1)
        )
        optimizer.step()
    for now, then in zip((param, optimizer.state[param]["exp_avg"]), before, strict=True):
        assert (now != then).all(1).tolist() == [False, True, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_adam_moves_zeros_in_rows_that_a_window_touched(maximize, dtype, device):
    """Gradients of -1, 0 and 1 are often zero, and often cancel."""
    torch.manual_seed(0)
    param = torch.randn(12, 21, dtype=dtype, device=device, requires_grad=True)
    twin = param.detach().cpu().clone().requires_grad_()
    ours = fused_optim.SparseAdam([param], 0.1, maximize=maximize, accumulation_steps=3)
    theirs = torch.optim.SparseAdam([twin], 0.1, maximize=maximize)
    for window in range(4):
        grads = [
            torch.sparse_coo_tensor(
                torch.randint(12, (1, 3)), torch.randint(-1, 2, (3, 21)), (12, 21), dtype=dtype
            )
            for _ in range(3 - window % 2)
        ]
        for grad in [*grads, None][:3]:
            param.grad = grad if grad is None else grad.to(device)
            ours.step()
            ours.load_state_dict(ours.state_dict())
        twin.grad = sum(grads[1:], grads[0]) / 3
        theirs.step()
    torch.testing.assert_close(param.cpu(), twin)


def test_sparse_adam_refuses_dense_gradients():
    (param,) = make_params(shapes=[(4, 3)])
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        fused_optim.SparseAdam([param]).step()


@either_way
def test_loss_scaled_sgd(fused, device):
    params = make_params(device, shapes=[(5, 3, 2)])
    sparse, dense = (
        fused_optim.SGD(params, momentum=0.9, fused=fused),
        fused_optim.SGD(plain := clones(params), momentum=0.9),
    )
    scaler = torch.amp.GradScaler(device.type)
    for index in range(5):
        grad = sparse_grad(params[0], [0, 2, 4])
        params[0].grad, plain[0].grad = scaler.scale(grad), grad.to_dense()
        if index == 1:
            params[0].grad._values()[0, 0, 0] = torch.inf
        scaler.step(sparse)
        scaler.update()
        if index != 1:
            dense.step()
            assert_identical(params[0].grad.to_dense(), plain[0].grad)
    assert_identical(snapshot(sparse), snapshot(dense))


def pages_written(tensor):
    """For a private mapping of a file: a page that was written is no longer the file's."""
    with open("/proc/self/pagemap", "rb") as pagemap:
        pagemap.seek(tensor.data_ptr() // mmap.PAGESIZE * 8)
        entries = [int.from_bytes(pagemap.read(8), "little") for _ in range(len(tensor))]
    return [page for page, entry in enumerate(entries) if entry >> 63 and not entry >> 61 & 1]


@pytest.mark.parametrize(
    ("case", "only_rows"),
    [
        *(
            (Case(name), True)
            for name in (
                "SGD",
                "Adagrad",
                "SparseAdam",
                "RMSprop",
                "Adadelta",
                "Adafactor",
                "Rprop",
            )
        ),
        (Case("SGD", {"ema_decay": 0.5}), True),
        (Case("Adagrad", {"weight_decay": 0.1}), False),
        (Case("Adam"), False),
    ],
    ids=str,
)
def test_which_rows_are_written(case, only_rows, device, tmp_path):
    if device.type != "cpu":
        pytest.skip("watches the host's pages")
    (tmp_path / "table").write_bytes(bytes(8 * mmap.PAGESIZE))
    table = torch.from_file(str(tmp_path / "table"), size=2 * mmap.PAGESIZE).view(8, -1)
    table.grad = sparse_grad(table, [6, 1])
    case.ours([table]).step()
    assert pages_written(table) == ([1, 6] if only_rows else list(range(8)))


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_dense_gradient_is_never_built(name):
    optimizer = Case(name).ours(params := make_params(shapes=[(20000, 16)]), max_grad_norm=1.0)
    params[0].grad = sparse_grad(params[0], [5, 77])
    optimizer.step()
    assert 0 < largest_allocation(optimizer.step) < 2000


@pytest.mark.parametrize(
    "indices", [[[0, 5], [0, 0]], [[0, -1], [0, 0]], [[0, 0], [1, 3]]], ids=str
)
def test_index_out_of_range(indices):
    params = make_params(shapes=[(4,), (5, 3, 2)])
    params[0].grad, params[1].grad = torch.ones(4), sparse_grad(params[1], indices, dims=2)
    optimizer = fused_optim.SGD(params)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"\[1\]: the gradient has the index .* out of range"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("width", [8, 9])
def test_many_16_bit_repeats_add_up(width, device):
    param = Parameter(torch.zeros(2, width, dtype=torch.bfloat16, device=device))
    param.grad = torch.sparse_coo_tensor(
        [[1] * 1024], param.new_ones(1024, width), param.shape, check_invariants=True
    )
    fused_optim.SGD([param], lr=1, momentum=0.9, state_dtype=torch.int8).step()
    assert param[:, 0].tolist() == [0, -1024]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [16, 5])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_popular_rows_are_summed_in_the_order_given(name, width, dtype, device):
    """Rows with one entry, with none, and with hundreds, whose sums depend on the order."""
    params = make_params(device, dtype, [(700, width)])
    indices = (700 ** torch.rand(1, 1500)).long() - 1
    values = torch.randn(1500, width).to(dtype)
    params[0].grad = torch.sparse_coo_tensor(
        indices, values, (700, width), check_invariants=True
    ).to(device)
    sums = torch.zeros(700, width, dtype=torch.promote_types(dtype, torch.float32))
    for row, entry in zip(indices[0].tolist(), values, strict=True):
        sums[row] += entry
    (twin,) = clones(params)
    twin.grad_dtype = None
    twin.grad = sums.to(device)
    for each in (params, [twin]):
        Case(name, {"lr": 0.5}).ours(each).step()
    assert_identical(params[0], twin)
