"""int8 state: its bytes, its rounding, and what outliers do to their neighbours."""

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

import fused_optim
from benchmarks.workloads import WORKLOADS
from cases import Case, every_optimizer
from formats import INT8
from fused_optim import _formats
from fused_optim._descriptors import op_options
from fused_optim._native import _C, ISA
from helpers import (
    BLOCK_SHAPES,
    assert_identical,
    clones,
    make_params,
    set_grads,
    snapshot,
    train,
    twins,
)

either_code = pytest.mark.parametrize("divides", [False, True], ids=["signed", "divisor"])


def encoded(values, divides, step=1):
    codes = torch.zeros_like(values, dtype=torch.int8)
    scales = values.new_zeros(values.numel() // 8, dtype=torch.uint8)
    rule, plain = "recode_divisor" if divides else "recode", values.clone()
    options = op_options(rule, given_step=step, into_state=True)
    torch.ops.fused_optim.step(rule, [plain], [plain], [codes, scales], options, [])
    return codes, scales


def rounded(values, divides, step=1):
    return _formats.decode(*encoded(values, divides, step), divides)


def documented_value(code, scale, divides):
    special = {254: torch.inf, 255: torch.nan} if divides else {128: torch.nan}
    if code in special or code == 0:
        return special.get(code, 0.0)
    exponent, fraction = divmod(8 * scale + (code - 246 if divides else code % 128 - 120), 8)
    sign = -1 if code > 128 and not divides else 1
    return sign * (1 + fraction / 8) * 2.0 ** (exponent - 127)


@either_code
def test_every_code_is_as_documented_and_comes_back(divides, device):
    top = 253 if divides else 127
    blocks = [([code, top, 0, 1, code, 9, 0, code], 40 + code * 5 % 215) for code in range(256)]
    blocks.append(([0] * 8, 0))
    codes, scales = (torch.tensor(each, dtype=torch.uint8) for each in zip(*blocks, strict=True))
    codes, scales = codes.view(torch.int8).to(device), scales.to(device)
    expected = [[documented_value(code, scale, divides) for code in row] for row, scale in blocks]
    assert_identical(
        values := _formats.decode(codes, scales, divides), torch.tensor(expected).to(device)
    )
    assert_identical(encoded(values, divides), (codes, scales))


@either_code
def test_rounds_once_to_a_neighbour(divides, device):
    values = (1 + torch.rand(999, 8)) * 2.0 ** torch.randint(-100, 100, (999, 1))
    values = (values * (1 if divides else torch.randn(999, 8).sign())).to(device)
    spacing = 2 ** (values.abs().log2().floor() - 3)
    assert ((rounded(values, divides) - values).abs() < spacing).all()


def test_rounding_is_unbiased_even_below_the_smallest_code(device):
    values = torch.tensor([1.0, 0.3, -1.001e-2, 3.5e-5, 3e-5, -2e-5, 1e-5, 5e-6], device=device)
    mean = torch.stack([rounded(values, False, step) for step in range(1, 1501)]).mean(0)
    assert_close(mean[:4], values[:4], rtol=0.004, atol=0)
    assert_close(mean[4:], values[4:], rtol=0, atol=1.5e-6)


@either_code
@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, 0x7FFFFFFF, -1], ids=hex)
def test_what_is_not_finite_stays_in_its_own_element(bits, divides, device):
    values = (torch.rand(24, 8) + 0.1).to(device)
    spoiled, where = values.clone(), torch.eye(8, dtype=torch.bool, device=device).repeat(3, 1)
    spoiled.view(torch.int32)[where] = bits
    result = rounded(spoiled, divides)
    assert_identical(result[~where], rounded(values.masked_fill(where, 0), divides)[~where])
    assert (result.isinf() if divides and bits == 0x7F800000 else result.isnan())[where].all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_one_bad_gradient_leaves_its_neighbours_training(bad, device):
    params = [Parameter(torch.zeros(2, 8, device=device)) for _ in range(2)]
    for param, options in zip(params, ({}, INT8), strict=True):
        optimizer = fused_optim.Adam([param], lr=0.1, betas=(0.5, 0.999), **options)
        for step in range(300 if bad == 1e30 else 20):
            param.grad = torch.ones_like(param)
            param.grad[0, 3] = bad if step == 2 else 1
            optimizer.step()
    # A finite momentum of 1e30 hides the others until it has decayed.
    assert_close(params[1], params[0], rtol=0.3 if bad == 1e30 else 0.1, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adamax", "Lion"])
def test_gradients_30000_times_apart_move_as_in_fp32(name, device):
    def distances(**options):
        torch.manual_seed(0)
        param = Parameter(torch.zeros(64, 8, device=device))
        optimizer = Case(name).ours([param], lr=1e-3, **options)
        sizes = torch.logspace(0, 1, 64, base=2)[:, None] * torch.tensor([3e4] + [1] * 7)
        for _ in range(200):
            param.grad = ((1 + 0.3 * torch.randn(64, 8)) * sizes).to(device)
            optimizer.step()
        return param.detach().mean(0)

    assert_close(distances(**INT8), distances(), rtol=0.1, atol=0)


def test_regression_with_one_input_in_eight_scaled_by_1000():
    inputs = torch.randn(256, 16) * torch.tensor([1000.0] + [1] * 7).repeat(2)
    targets = inputs @ (torch.randn(16, 4) / inputs.std(0)[:, None])
    param = Parameter(torch.zeros(4, 16))
    optimizer = fused_optim.Adam([param], lr=0.02, **INT8)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1500)
    for _ in range(1500):
        errors = inputs @ param.detach().T - targets
        param.grad = errors.T @ inputs / 512
        optimizer.step()
        schedule.step()
    assert optimizer.state[param]["exp_avg"].dtype == torch.int8
    assert errors.square().mean() < 1e-8


def test_second_moment_is_unbiased_and_does_not_freeze(device):
    param = Parameter(torch.zeros(8, 128, device=device))
    optimizer = fused_optim.Adam([param], **INT8)
    for grad, expected in [(1.0, 0.777), (0.01, 0.173)]:
        param.grad = torch.full_like(param, grad)
        for _ in range(1500):
            optimizer.step()
        moments = optimizer.torch_state_dict()["state"][0]["exp_avg_sq"]
        assert moments.mean().item() == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad", "Adamax"])
def test_update_does_not_blow_up_beside_large_gradients(name, device):
    def largest_move(**options):
        torch.manual_seed(0)
        param = Parameter(torch.zeros(64, 8, device=device))
        optimizer, largest = Case(name).ours([param], lr=1, eps=1e-30, **options), 0
        for _ in range(60):
            param.grad = (torch.randn(64, 8) * torch.logspace(-12, 2, 8)).to(device)
            before = param.detach().clone()
            optimizer.step()
            largest = max(largest, (param - before).abs().max().item())
        return largest

    assert largest_move(**INT8) < 1.5 * largest_move()


@pytest.mark.parametrize("name", ["Lion", "Adam"])
def test_small_momentum_can_change_its_sign(name, device):
    param = Parameter(torch.zeros(1, 8, device=device))
    optimizer = Case(name).ours([param], lr=1e-3, **INT8)
    for grad in (1e-5, -1e-5):
        before = param[0, 1].item()
        param.grad = torch.tensor([[1, grad] * 4], device=device)
        for _ in range(400):
            optimizer.step()
        assert (param[0, 1].item() - before) * grad < 0


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_back_end_gives_the_same_bits(case, dtype, device):
    if case.takes_sums:
        pytest.skip("the order of a sum depends on the back end")
    params = make_params(device, dtype, BLOCK_SHAPES)
    here = case.ours(params, **INT8)
    there = case.ours(copies := twins(params, lambda p: p.detach().cpu().clone()), **INT8)
    for optimizer, own in ((here, params), (there, copies)):
        torch.manual_seed(1)
        for _ in range(3):
            for param in own:
                param.grad = (torch.randn(param.shape) * torch.randn(param.shape).mul(5).exp()).to(
                    param
                )
            optimizer.step()
        _C.select_isa("portable" if ISA != "portable" and optimizer is here else ISA)
    assert_close(snapshot(here), snapshot(there), rtol=0, atol=0, check_device=False)


def test_state_is_independent_of_strides(device):
    params = make_params(device, shapes=[(4, 8, 3, 5)])
    others = twins(params, lambda p: p.detach().clone(memory_format=torch.channels_last))
    first, second = (fused_optim.Adam(each, **INT8) for each in (params, others))
    train(first, second)
    for key, value in (state := second.state[others[0]]).items():
        state[key] = value.mT.contiguous().mT if value.dim() else value
    train(first, second, steps=2)
    assert_identical(snapshot(first), snapshot(second))


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((5, 16), (5, 2)),
        ((3, 5, 8), (3, 5, 1)),
        ((3, 8, 3, 3), (3, 9)),
        ((2**18,), (2**15,)),
        ((4096,), None),
        ((8, 12), None),
        ((), None),
    ],
    ids=str,
)
def test_blocks_do_not_cross_rows(shape, scales):
    train(optimizer := fused_optim.Lion(make_params(shapes=[shape]), **INT8))
    (state,) = optimizer.state.values()
    assert state["exp_avg"].shape == shape
    assert state["exp_avg"].dtype == (torch.int8 if scales else torch.bfloat16)
    assert getattr(state.get("exp_avg_scales"), "shape", None) == scales


def test_adamw_on_gpt2_takes_under_2_3_bytes_a_parameter():
    def bytes_for(shape):
        """Of two rows, which tell as much as all."""
        param = Parameter(torch.zeros((2, *shape[1:]) if len(shape) > 1 else shape))
        train(optimizer := fused_optim.AdamW([param], **INT8))
        arrays = [value for value in optimizer.state[param].values() if value.dim()]
        return sum(each.nbytes for each in arrays) / param.numel() * torch.Size(shape).numel() + 8

    shapes = WORKLOADS["gpt2"]
    assert sum(map(bytes_for, shapes)) <= 2.3 * sum(torch.Size(each).numel() for each in shapes)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: state.pop("exp_avg_scales"), "no uint8 'exp_avg_scales'"),
        (lambda state: state.update(exp_avg_scales=torch.zeros(4, 2)), "uint8"),
        (lambda state: state.update(exp_avg_scales=state["exp_avg_sq_scales"]), "overlaps"),
        (lambda state: state.update(exp_avg=state["exp_avg"].reshape(8, 8)), "has shape"),
    ],
)
def test_spoiled_state_changes_nothing(spoil, cause):
    train(optimizer := fused_optim.Adam(params := make_params(shapes=[(4, 16)]), **INT8))
    spoil(optimizer.state[params[0]])
    before = clones(params)
    set_grads(params)
    with pytest.raises(RuntimeError, match=cause):
        optimizer.step()
    assert_identical(params, before)


def test_loading_into_wider_state_decodes_it():
    train(saved := fused_optim.Adam(params := make_params(shapes=[(4, 16)]), **INT8), steps=2)
    wider = fused_optim.Adam(clones(params), state_dtype="float32")
    wider.load_state_dict(saved.state_dict())
    (state,) = wider.state.values()
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert_identical(wider.torch_state_dict()["state"], saved.torch_state_dict()["state"])


def test_sparse_gradient_whose_entries_cut_blocks(device):
    copies = clones(params := make_params(device, shapes=[(4, 16)]))
    sparse, dense = (fused_optim.Adam(each, **INT8) for each in (params, copies))
    copies[0].grad = torch.randn(4, 16).relu().to(device)
    params[0].grad = copies[0].grad.to_sparse()
    sparse.step()
    dense.step()
    assert_identical(snapshot(sparse), snapshot(dense))
    with pytest.raises(RuntimeError, match="must be a multiple of 8"):
        fused_optim.SparseAdam(params, **INT8).step()
