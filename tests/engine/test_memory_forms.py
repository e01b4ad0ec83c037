"""Ordinary input in another form gives the result of the clean form. Nothing else is touched."""

import pytest
import torch
from torch.nn import Parameter

import fused_optim
from cases import every_case, every_optimizer
from helpers import (
    HALVES,
    assert_identical,
    assert_matches,
    clones,
    make_params,
    set_grads,
    snapshot,
    train,
    twins,
)

GRADIENT_FORMS = {
    "transposed": lambda grad: grad.t().contiguous().t(),
    "misaligned": lambda grad: torch.cat([grad.new_zeros(1), grad.flatten()])[1:].view_as(grad),
    "sliced": lambda grad: torch.cat([grad, grad], 1)[:, : grad.size(1)],
    "expanded": lambda grad: grad[:1].expand_as(grad),
    "lazily negated": lambda grad: torch._neg_view(-grad),
    "sparse": lambda grad: torch.nn.functional.hardshrink(grad).to_sparse(),
}


@every_optimizer
@pytest.mark.parametrize("form", GRADIENT_FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_gradient_forms(case, form, dtype, device):
    params = make_params(device, dtype, [(2, 3), (37, 41)])
    clean = clones(params)
    ours, expected = case.ours(params), case.ours(clean)
    for _ in range(2):
        set_grads(params)
        for param, twin in zip(params, clean, strict=True):
            param.grad = GRADIENT_FORMS[form](param.grad)
            twin.grad = param.grad.to_dense().resolve_neg().contiguous().clone()
        ours.step()
        expected.step()
    # A GPU deals out the terms of a sum differently when the gradient is sparse.
    same = torch.testing.assert_close if form == "sparse" and case.takes_sums else assert_identical
    same(snapshot(ours), snapshot(expected))


@every_optimizer
def test_lazily_conjugated_gradient_and_parameter(case, device):
    if not case.takes_complex:
        pytest.skip("refuses complex parameters, as torch does")
    params = [
        Parameter(torch.randn(5, 3, dtype=torch.complex128, device=device).conj()),
        *make_params(device, torch.complex128),
    ]
    ours, oracle = case.ours(params), case.oracle(wide := twins(params))
    for _ in range(2):
        set_grads(params, wide)
        for param in params:
            param.grad = param.grad.conj_physical().conj()
        ours.step()
        oracle.step()
    assert_matches(ours, oracle)


@every_optimizer
def test_channels_last(case, device):
    params = [
        Parameter(torch.randn(4, 6, 3, 5, device=device).to(memory_format=torch.channels_last))
    ]
    ours, oracle = case.ours(params), case.oracle(twins(params))
    train(ours, oracle, steps=3)
    assert_matches(ours, oracle)


def test_strided_parameter_leaves_its_gaps(device):
    base = torch.zeros(8, device=device)
    param = base[::2]
    param.grad = torch.ones(4, device=device)
    fused_optim.SGD([param], lr=1).step()
    assert base.tolist() == [-1, 0] * 4


@pytest.mark.parametrize(
    "split",
    [
        lambda x: [x[:, ::2], x[:, 1::2]],
        lambda x: list(x.split([1, 2, 3], 1)),
        lambda x: list(x.unbind(0)),
    ],
    ids=["alternate", "columns", "rows"],
)
def test_disjoint_views_of_one_buffer(split, device):
    weights, grads = torch.zeros(4, 6, device=device), torch.randn(4, 6, device=device)
    params = split(weights)
    for param, grad in zip(params, split(grads), strict=True):
        param.grad = grad
    fused_optim.SGD(params, lr=1).step()
    assert_identical(weights, -grads)


def test_parameters_may_share_a_gradient_or_be_their_own(device):
    a, b, c = params = [Parameter(torch.ones(40, device=device)) for _ in range(3)]
    a.grad = b.grad = torch.full_like(a, 0.5)
    c.grad = c.detach()
    fused_optim.SGD(params, lr=0.5).step()
    assert [set(param.tolist()) for param in params] == [{0.75}, {0.75}, {0.5}]


@pytest.mark.parametrize(
    "sizes",
    [
        [1, 0],
        [1, 1, 0, 1, 0],
        [0],
        [0, 0, 5],
        [8, 9, 64, 65],
        [1, 0] * 300,
        [16384, 16385, 0, 50001],
    ],
    ids=lambda sizes: str(sizes[:5]),
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES], ids=str)
@pytest.mark.parametrize("gap", [8, 3], ids=["aligned", "misaligned"])
def test_each_element_is_visited_exactly_once(sizes, dtype, gap, device):
    rooms = [-(-size // 8) * 8 + gap for size in sizes]
    memory = torch.zeros(sum(rooms), dtype=dtype, device=device)
    expected = memory.clone()
    params = [room[:size] for room, size in zip(memory.split(rooms), sizes, strict=True)]
    for param, room in zip(params, expected.split(rooms), strict=True):
        param.grad = torch.ones_like(param)
        room[: len(param)] = -1
    fused_optim.SGD(params, lr=1).step()
    assert_identical(memory, expected)


@every_case
def test_gradients_are_left_alone(case, device):
    params = make_params(device)
    set_grads(params)
    before = [(param.grad.clone(), param.grad._version) for param in params]
    optimizer = case.ours(params)
    optimizer.step()
    optimizer.step()
    assert_identical([(param.grad, param.grad._version) for param in params], before)


@every_optimizer
def test_replaced_parameters_storage_and_state_are_noticed(case, device):
    params = make_params(device, torch.float64)
    ours, oracle = case.ours(params), case.oracle(twins(params))
    train(ours, oracle)
    params[0].data = params[0].data.clone()
    for key, value in ours.state[params[1]].items():
        ours.state[params[1]][key] = value.clone()
    ours.param_groups[0]["params"][4] = replacement = clones(params)[4]
    ours.state[replacement] = ours.state.pop(params[4], {})
    train(ours, oracle, steps=2)
    assert_matches(ours, oracle)


def test_copy_on_write_clone_is_not_changed(device):
    param = torch.ones(5, device=device)
    kept = param._lazy_clone()
    param.grad = torch.ones_like(param)
    fused_optim.SGD([param], lr=1).step()
    assert (param.tolist(), kept.tolist()) == ([0] * 5, [1] * 5)


@every_optimizer
def test_steady_state_allocates_nothing_large(case):
    params = make_params(shapes=[(512, 512)] * 2)
    optimizer = case.ours(params)
    train(optimizer)
    params[1].grad = params[1].grad.t()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        optimizer.step()
        torch.empty(1000)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 4000 <= largest < 512 * 512 / 4


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_more_than_two_billion_elements(place):
    param = torch.zeros(2**31 + 77, dtype=torch.bfloat16, device=place)
    param.grad = torch.ones_like(param)
    fused_optim.SGD([param], lr=1, momentum=0.9).step()
    assert (param.min(), param.max()) == (-1, -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES], ids=str)
@pytest.mark.parametrize(
    "stages", [{}, {"max_grad_norm": 1.0, "ema_decay": 0.5}], ids=["plain", "stages"]
)
def test_views_of_a_flat_buffer_at_every_offset(dtype, stages, device):
    """Each view has neighbours that must keep their values."""
    weights, grads = torch.randn(2, 9, 105).to(device, dtype)
    before = weights.clone()
    views = [row[1:-1] for row in weights]
    copies = clones(views)
    ours, clean = (fused_optim.AdamW(each, fused=True, **stages) for each in (views, copies))
    for view, twin, row in zip(views, copies, grads, strict=True):
        view.grad, twin.grad = row[2:], row[2:].clone()
    for optimizer in (ours, clean):
        if stages:
            optimizer.grad_scale = torch.tensor(4.0, device=device)
        optimizer.step()
    assert_identical(snapshot(ours), snapshot(clean))
    assert_identical([view.grad for view in views], [twin.grad for twin in copies])
    assert_identical(weights[:, [0, -1]], before[:, [0, -1]])


def test_a_parameter_for_each_column_of_a_matrix():
    """Their ranges all overlap, and there are too many to look at every pair."""
    matrix = torch.zeros(3, 40_000)
    columns = list(matrix.unbind(1))
    for column in columns:
        column.grad = torch.ones(3)
    (optimizer := fused_optim.SGD(columns, lr=1)).step()
    assert (matrix == -1).all()
    (across := matrix[1, 7:9]).grad = torch.ones(2)
    optimizer.add_param_group({"params": [across]})
    with pytest.raises(RuntimeError, match=r"overlaps in memory with parameter .*\[[78]\]"):
        optimizer.step()
