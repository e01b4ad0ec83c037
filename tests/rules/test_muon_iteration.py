"""Muon's iteration against float64: its error, its options, and the products that it takes."""

import copy

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

import fused_optim
from composed import ALL, Composed
from fused_optim._optimizers import muon
from helpers import (
    assert_identical,
    clones,
    make_params,
    set_grads,
    snapshot,
    train,
    twins,
    widened,
)
from orthogonal import QUINTIC, Products, ReferenceMuon, newton_schulz, with_spectrum

HAS_BF16_UNITS = muon._cpu_has_bf16_units()
SPECTRA = ["flat", "power-law", "exponential", "low-rank", "rank-one"]
POLAR = torch.tensor(muon._POLAR_EXPRESS, dtype=torch.float64).view(-1, 3).tolist()


def orthogonalised(grads, device, **options):
    params = [Parameter(torch.zeros_like(grad, device=device)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.to(device)
    plain = dict(lr=1, momentum=0, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    fused_optim.Muon(params, **plain, **options).step()
    return [widened(param) / (-0.2 * max(param.shape) ** 0.5) for param in params]


def errors(grads, device, triples, **options):
    """Ours and torch's, for each gradient."""
    for grad, ours in zip(grads, orthogonalised(grads, device, **options), strict=True):
        exact = newton_schulz(grad, triples)
        yield (ours - exact).norm(), (newton_schulz(grad, triples, torch.bfloat16) - exact).norm()


def test_the_yardstick_has_the_error_of_torch():
    param = Parameter(torch.zeros(32, 96))
    param.grad = with_spectrum("exponential", 32, 96)
    exact = newton_schulz(param.grad)
    expected = (newton_schulz(param.grad, dtype=torch.bfloat16) - exact).norm().item()
    torch.optim.Muon([param], lr=1, momentum=0, weight_decay=0).step()
    assert (-param - exact).norm().item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(48, 160), (100, 41), (48, 56)], ids=str)
def test_error_is_no_more_than_torchs(spectrum, shape, device):
    grads = [with_spectrum(spectrum, *shape) * scale for scale in (1e-6, 1, 1e6)]
    for ours, torchs in errors(grads, device, [QUINTIC] * 5):
        assert ours <= torchs


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(
    ("triples", "options"),
    [
        ([QUINTIC] * 10, {"ns_steps": 10}),
        (POLAR[:5], {"ns_coefficients": "polar_express"}),
        (POLAR + POLAR[-1:], {"ns_coefficients": "polar_express", "ns_steps": 9}),
    ],
    ids=["ten steps", "polar", "long polar"],
)
def test_longer_and_steeper_iterations(spectrum, triples, options, device):
    [(ours, torchs)] = errors([with_spectrum(spectrum, 48, 160)], device, triples, **options)
    # So many steps raise any rounding to full size, in every direction that a low rank leaves.
    assert ours <= torchs * (1.05 if len(triples) > 5 and "rank" in spectrum else 1)


@pytest.fixture
def bf16_units(monkeypatch):
    monkeypatch.setattr(muon, "_cpu_has_bf16_units", lambda: True)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(72, 200), (130, 65), (72, 80), (390, 400)], ids=str)
def test_error_with_bf16_units(spectrum, shape, bf16_units):
    """The arithmetic is torch's own there, so the errors are alike over several gradients."""
    grads = [with_spectrum(spectrum, *shape) * scale for scale in (1e-6, 1e-2, 1, 1e6)]
    with Products(in_fp32=not HAS_BF16_UNITS) as products:
        ours, torchs = torch.tensor([*errors(grads, "cpu", [QUINTIC] * 5)]).sum(0)
    assert products.dtypes == {torch.bfloat16}
    # On a flat spectrum all of a diagonal rounds one way, so both errors vary more.
    assert ours <= torchs * (1.1 if spectrum == "flat" else 1.05)


@pytest.mark.parametrize(
    ("shape", "splits"),
    [((64, 200), None), ((200, 64), None), ((192, 200), 3), ((100, 200), (64, 36))],
    ids=str,
)
def test_narrow_matrices_stay_in_fp32(shape, splits, bf16_units):
    with Products() as products:
        orthogonalised([torch.randn(shape)], "cpu", row_splits=splits)
    assert products.dtypes == {torch.float32}


@pytest.mark.parametrize("options", [{}, {"eps": 0.0}, {"row_beta": 0.9}], ids=str)
def test_zero_gradients_give_zero(options, device):
    results = orthogonalised([torch.zeros(8, 30), torch.zeros(9, 9)], device, **options)
    assert not any(result.any() for result in results)


FORMS = {
    "stacked": ([(3, 8, 20), (2, 2, 9, 7), (8, 20), (70, 8, 9)], {"matrices": "stacked"}),
    "flattened": ([(6, 4, 3, 3), (30, 2, 5), (6, 4, 3, 3), (8, 20)], {"matrices": "flattened"}),
    "equal parts": ([(24, 20), (24, 20), (3, 1)], {"row_splits": 3}),
    "unequal parts": ([(32, 20)] * 3, {"row_splits": (24, 7, 1)}),
    "stacked parts": ([(3, 32, 20)] * 2, {"row_splits": [24, 8], "matrices": "stacked"}),
    "a triple a step": (
        [(8, 20), (9, 9)],
        {"ns_steps": 3, "ns_coefficients": [QUINTIC, (2.5, -2.0, 0.5), (1.5, -0.5, 0.0)]},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [{}, {"row_beta": 0.8}], ids=["Muon", "NorMuon"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_forms_of_matrices(form, rows, dtype, device):
    shapes, options = FORMS[form]
    params = make_params(device, dtype, shapes)
    if form == "flattened":
        params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    ours = fused_optim.Muon(params, lr=0.02, **options, **rows, **ALL)
    oracle = Composed(ReferenceMuon(copies := twins(params), lr=0.02, **options, **rows), **ALL)
    for call in range(3 * ALL["accumulation_steps"]):
        if call == 4:
            checkpoint = copy.deepcopy(ours.state_dict())
            ours = fused_optim.Muon(params, matrices=options.get("matrices"))
            ours.load_state_dict(checkpoint)
        # The first has no gradient for a whole window, in which its neighbours have.
        train(ours, oracle, skip=[0] if call // ALL["accumulation_steps"] == 1 else [])
    limit = 1e-9 if dtype == torch.float64 else 2e-3
    assert_close([*map(widened, params)], [*map(widened, copies)], rtol=0, atol=limit)


@pytest.fixture
def fp16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


CUBIC = (1.5, -0.5, 0.0)
BF16_FORMS = {
    "cubic": ([(72, 90), (90, 72)] * 2, {"ns_steps": 10, "ns_coefficients": [CUBIC] * 10}),
    "a triple a step": (
        [(72, 90), (72, 90), (90, 72)],
        {"ns_steps": 4, "ns_coefficients": [QUINTIC, (0.0, 2.0, -1.0), (2.5, -2.0, 0.5), CUBIC]},
    ),
    "stacked": ([(3, 72, 90)], {"matrices": "stacked"}),
    "parts": ([(100, 90)] * 2, {"row_splits": (72, 28)}),
    "NorMuon": ([(90, 72)] * 2, {"row_beta": 0.8}),
}


@pytest.mark.parametrize("form", BF16_FORMS)
def test_forms_in_bf16(form, device, bf16_units, fp16_accumulation):
    shapes, options = BF16_FORMS[form]
    params = make_params(device, shapes=shapes)
    for param in params:
        param.data.zero_()
    ours = fused_optim.Muon(params, lr=1, **options)
    with Products() as products:
        train(ours, ReferenceMuon(copies := twins(params), lr=1, **options))
    assert products.dtypes == {torch.bfloat16}
    for param, exact in zip(map(widened, params), map(widened, copies), strict=True):
        assert (param - exact).norm() < 0.04 * exact.norm()


def test_a_skipped_step_leaves_the_moments_of_rows(device):
    params = make_params(device, shapes=[(8, 20)] * 2)
    train(optimizer := fused_optim.Muon(params, row_beta=0.9, skip_nonfinite=True))
    before = snapshot(optimizer)
    params[1].grad[0, 0] = torch.nan
    optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert before["state"][0]["second_momentum_buffer"].shape == (8, 1)


def test_only_a_windows_last_call_multiplies(device):
    def multiplying_calls(optimizer, calls):
        counts = []
        for _ in range(calls):
            set_grads(params)
            with Products() as products:
                optimizer.step()
            counts.append(int(products.calls > 0))
        return counts

    params = make_params(device, shapes=[(8, 20)])
    optimizer = fused_optim.Combined([fused_optim.Muon(params)], accumulation_steps=3)
    assert multiplying_calls(optimizer, 4) == [0, 0, 1, 0]
    checkpoint = copy.deepcopy(optimizer.state_dict())
    assert multiplying_calls(optimizer, 1) == [0]
    optimizer.load_state_dict(checkpoint)
    assert multiplying_calls(optimizer, 4) == [0, 1, 0, 0]
    optimizer.state[params[0]]["accumulated_calls"].zero_()
    assert multiplying_calls(optimizer, 4) == [0, 0, 1, 0]
    optimizer.param_groups[0]["accumulation_steps"] = 2
    assert multiplying_calls(optimizer, 3) == [1, 0, 1]


def test_an_overflow_does_not_shift_the_window(device):
    params = make_params(device, shapes=[(8, 20)])
    ours = fused_optim.Muon(params, accumulation_steps=2, fused=True)
    plain = fused_optim.Muon(copies := clones(params), accumulation_steps=2)
    for overflows in (0, 1, 0, 0, 0):
        set_grads(params, copies)
        ours.found_inf = torch.tensor(float(overflows), device=device)
        ours.step()
        del ours.found_inf
        if not overflows:
            plain.step()
    assert_identical(snapshot(ours), snapshot(plain))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"matrices": "piled"}, "matrices must be 'stacked', 'flattened' or None"),
        ({"row_splits": 0}, "row_splits must be"),
        ({"row_splits": (6,)}, "row_splits must be"),
        ({"row_splits": 4}, r"\[0\]: it has 6 rows, which its group's row_splits do not divide"),
        ({"row_splits": (4, 4)}, "row_splits do not add up to"),
        ({"row_beta": 1}, "row_beta must be above 0 and below 1"),
        ({"ns_coefficients": "polar"}, "'polar_express', not 'polar'"),
        ({"ns_coefficients": [QUINTIC] * 4}, "4 triples, but ns_steps is 5"),
        ({"use_muon": False}, "use_muon=False. MuonAdamW takes"),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
def test_bad_options(options, cause):
    params = make_params(shapes=[(6, 5)])
    before = clones(params)
    with pytest.raises(ValueError, match=cause):
        train(fused_optim.Muon([{"params": params, **options}]))
    assert_identical(params, before)
