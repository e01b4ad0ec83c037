"""Rules that take sums over tensors, at sizes that cross chunks, bands and strips."""

import pytest
import torch
from torch.nn import Parameter

import fused_optim
from cases import ONE_EACH, Case
from helpers import (
    HALVES,
    assert_identical,
    assert_matches,
    assert_within_one_ulp,
    clones,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
)

MEASURING = [case for case in ONE_EACH if case.takes_sums]
ADAFACTOR = Case("Adafactor", {"eps": (1e-7, 1e-3)})


@pytest.mark.parametrize("case", [*MEASURING, ADAFACTOR], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_large_tensors(case, dtype, device):
    shapes = [
        (257, 131),
        (40001,),
        (3, 129, 130),
        (2, 3000),
        (3000, 2),
        (1, 1500),
        (1500, 1),
        (40, 30, 3, 3),
        (300, 264),
        (3, 130, 8),
        (5, 0, 3),
        (4, 0),
    ]
    params = make_params(device, dtype, shapes)
    ours, oracle = case.ours(params), case.oracle(twins(params))
    train(ours, oracle, steps=3)
    assert_matches(ours, oracle)


@pytest.mark.parametrize("case", [ADAFACTOR, Case("RowwiseAdagrad", {"lr": 0.1})], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rows_of_every_length_around_a_vec_a_strip_and_a_tile(case, dtype, device):
    lengths = [*range(1, 19), 31, 33, 63, 64, 65, 127, 128, 129, 511, 512, 513, 1023, 1025]
    shapes = [(2, 131 if length < 130 else 5, length) for length in lengths]
    shapes += [(2100 // length, rows, length) for length in (1, 3, 7, 17) for rows in (1, 2, 9)]
    params = make_params(device, dtype, shapes)
    ours, oracle = case.ours(params), case.oracle(twins(params))
    train(ours, oracle, steps=2)
    assert_matches(ours, oracle)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"master_weights": True}, {"accumulation_steps": 2}], ids=str
)
def test_adafactor_on_large_16_bit_matrices(dtype, options, device):
    params = make_params(device, dtype, [(300, 264), (3, 130, 8), (129, 131)])
    ours, oracle = (
        ADAFACTOR.ours(params, lr=0.5, **options),
        ADAFACTOR.oracle(copies := twins(params), lr=0.5),
    )
    train(ours, oracle)
    if "accumulation_steps" in options:
        ours.step()
    for param, twin in zip(params, copies, strict=True):
        assert_within_one_ulp(param, twin)


def test_adafactor_with_strided_means(device):
    params = make_params(device, torch.float64, [(3, 4, 5)])
    ours, oracle = ADAFACTOR.ours(params), ADAFACTOR.oracle(twins(params))
    train(ours, oracle)
    state = ours.state[params[0]]
    state["col_var"] = state["col_var"].permute(2, 1, 0).contiguous().permute(2, 1, 0)
    train(ours, oracle, steps=2)
    assert_matches(ours, oracle)


def test_adafactor_default_eps_follows_the_dtype(device):
    params = make_params(device, shapes=[(6, 5), (9,)])
    ours, theirs = (
        fused_optim.Adafactor(params),
        torch.optim.Adafactor(twins(params, lambda p: p.detach().cpu().clone()), foreach=False),
    )
    train(ours, theirs, steps=3, scale=1e-7)
    assert_matches(ours, theirs)


def test_adafactor_means_are_checked():
    (param,) = make_params(shapes=[(4, 5)])
    optimizer = fused_optim.Adafactor([param])
    train(optimizer)
    state = optimizer.state[param]
    for wrong, cause in [
        (torch.ones(4), r"'row_var' has shape \[4\], but the parameter needs \[4, 1\]"),
        (state["col_var"][0, 1:, None], "overlaps in memory"),
    ]:
        state["row_var"] = wrong
        with pytest.raises(RuntimeError, match=cause):
            optimizer.step()


def test_lamb_clips_over_all_groups_by_default(device):
    params = make_params(device, torch.float64)
    ours = fused_optim.LAMB([{"params": params[:2]}, {"params": params[2:]}], eps=0.1)
    oracle = Case("LAMB", {"eps": 0.1}).oracle(wide := twins(params))
    for scale in (1, 1e-3, 5):
        set_grads(params, wide, scale=scale)
        norm = torch.nn.utils.get_total_norm([twin.grad for twin in wide])
        for twin in wide:
            twin.grad /= max(1, norm)
        ours.step()
        oracle.step()
    assert_matches(ours, oracle)


def test_lamb_moves_a_zero_parameter(device):
    param = Parameter(torch.zeros(3, device=device))
    param.grad = torch.full_like(param, 0.1)
    fused_optim.LAMB([param], lr=0.5).step()
    assert param.tolist() == pytest.approx([-0.5] * 3, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{"lr": 0, "beta": 0.1}, {"initial_accumulator_value": 0}], ids=str
)
def test_ftrl_never_divides_by_zero(options, device):
    optimizer = fused_optim.Ftrl(make_params(device), **options)
    train(optimizer, scale=0)
    assert all(param.isfinite().all() for param in params_of(optimizer))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lion", {"lr": -1}),
        ("Lion", {"betas": (0.9, 1.0)}),
        ("Ftrl", {"learning_rate_power": 0.5}),
        ("Ftrl", {"l1_regularization_strength": -1}),
        ("LAMB", {"eps": float("nan")}),
        ("LAMB", {"lr": torch.ones(2)}),
        ("NovoGrad", {"norm_type": 1}),
    ],
    ids=str,
)
def test_invalid_hyperparameters(name, options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        getattr(fused_optim, name)(make_params(), **options)


@pytest.mark.parametrize("name", ["Lion", "Ftrl", "NovoGrad"])
def test_defaults_of_the_rules_that_torch_lacks(name):
    params = make_params(dtype=torch.float64)
    ours, oracle = Case(name).ours(params), Case(name).oracle(twins(params))
    train(ours, oracle, steps=4)
    assert_matches(ours, oracle)


def test_adafactor_without_eps_leaves_unused_rows_and_columns(device):
    param = Parameter(torch.ones(3, 3, device=device))
    param.grad = torch.diag(torch.tensor([1.0, 1, 0], device=device))
    fused_optim.Adafactor([param], eps=(0, 1e-3)).step()
    assert param[2].tolist() == param[:, 2].tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["offset", "strided"])
def test_adafactor_gives_the_same_bits_for_a_gradient_in_another_form(form, dtype, device):
    params = make_params(device, dtype, [(64, 256)])
    ours, clean = ADAFACTOR.ours(params), ADAFACTOR.ours(copies := clones(params))
    for _ in range(3):
        buffer = torch.randn(2 * 64 * 256).to(device, dtype)
        params[0].grad = (buffer[1 : 1 + 64 * 256] if form == "offset" else buffer[::2]).view(
            64, 256
        )
        copies[0].grad = params[0].grad.clone(memory_format=torch.contiguous_format)
        ours.step()
        clean.step()
    assert_identical(snapshot(ours), snapshot(clean))
