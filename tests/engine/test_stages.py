"""Clipping, skipping, accumulation and the moving average, against torch's own parts."""

import itertools

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

import fused_optim
from cases import Case, every_optimizer
from composed import ALL, STAGES, Composed
from copies import COPIES, through_a_file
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
from scaling import scaled_step

COMBINATIONS = [
    {key: value for stage in chosen for key, value in stage.items()}
    for count in range(1, 6)
    for chosen in itertools.combinations(STAGES, count)
]
ADAMW = Case("AdamW", {"lr": 0.02, "eps": 0.1})


def rough_training(ours, oracle, stages, steps=15):
    """Gradients of changing size, some missing, and a NaN if that is to be skipped."""
    for index in range(steps):
        set_grads(
            params_of(ours),
            params_of(oracle),
            scale=[1, 0.1][index % 2],
            skip=[(), (0,), (0, 1), (0, 4)][index % 4] if index > 2 else (0,),
        )
        if index == 7 and stages.get("skip_nonfinite"):
            for each in (ours, oracle):
                params_of(each)[5].grad[3, 3] = torch.nan
        ours.step()
        oracle.step()


@pytest.mark.parametrize("stages", COMBINATIONS, ids=lambda stages: "+".join(stages))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_combination(stages, dtype, device):
    params = make_params(device, dtype)
    wide = twins(params)
    ours = ADAMW.ours([{"params": params[:3]}, {"params": params[3:], "lr": 0.05}], **stages)
    oracle = Composed(
        ADAMW.oracle([{"params": wide[:3]}, {"params": wide[3:], "lr": 0.05}]), **stages
    )
    rough_training(ours, oracle, stages)
    assert_matches(ours, oracle)
    if stages.keys() & {"max_grad_norm", "skip_nonfinite"}:
        assert_close(ours.grad_norm.cpu(), oracle.grad_norm.to(dtype))
    else:
        assert ours.grad_norm is None


@every_optimizer
@pytest.mark.parametrize("stages", [STAGES[0], ALL], ids=["clipping", "all"])
def test_every_optimizer(case, stages, device):
    params = make_params(device, torch.float64)
    ours, oracle = case.ours(params, **stages), Composed(case.oracle(twins(params)), **stages)
    rough_training(ours, oracle, stages)
    assert_matches(ours, oracle, rtol=1e-6, atol=1e-6)  # LAMB clips without torch's 1e-6


def test_muon(device):
    params = make_params(device, torch.float64, [(8, 20)] * 7)
    ours = fused_optim.Muon(params, lr=0.02, **ALL)
    oracle = Composed(torch.optim.Muon(twins(params), lr=0.02), **ALL)
    rough_training(ours, oracle, ALL)
    assert_matches(ours, oracle, rtol=0, atol=2e-3)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_parameters_have_fp32_sums_and_averages(dtype, device):
    params = make_params(device, dtype)
    stages = {"accumulation_steps": 300, "max_grad_norm": 1.0, "ema_decay": 0.999}
    ours, oracle = (
        fused_optim.SGD(params, lr=9, stochastic_rounding=False, **stages),
        Composed(torch.optim.SGD(wide := twins(params), lr=9), **stages),
    )
    train(ours, oracle, steps=300)
    first = [param.detach().float() for param in params]
    for param, twin in zip(params, wide, strict=True):
        assert_within_one_ulp(param, twin)
    assert_identical([ours.state[param]["ema"] for param in params], first)
    for _ in range(300):
        ours.step()
    assert_close(
        [ours.state[param]["ema"] for param in params],
        [start.lerp(param.float(), 0.001) for start, param in zip(first, params, strict=True)],
        rtol=1e-6,
        atol=1e-7,
    )
    assert ours.state[params[0]]["accumulated_grad"].dtype == torch.float32


def test_norm_spans_dtypes_and_devices(device):
    params = [
        param
        for dtype in (torch.bfloat16, torch.float64, torch.complex64, torch.float32)
        for place in (device, "cpu")
        for param in make_params(place, dtype)
    ]
    optimizer = fused_optim.SGD(params, max_grad_norm=1.0)
    set_grads(params, wide := twins(params))
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(
        torch.nn.utils.get_total_norm([twin.grad for twin in wide]).item(), rel=1e-6
    )


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1e20),
        (torch.float32, 3e35),
        (torch.bfloat16, 2.0**70),
        (torch.float64, 1e200),
    ],
    ids=str,
)
def test_large_finite_gradients_do_not_overflow_the_norm(dtype, size, device):
    param = Parameter(torch.zeros(101, dtype=dtype, device=device))
    param.grad = torch.full_like(param, size)
    param.grad[50] = 1
    optimizer = fused_optim.SGD([param], lr=1, max_grad_norm=5.0, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(10 * size, rel=1e-6)
    assert param[0].item() == pytest.approx(-0.5, rel=1e-6)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("stages", STAGES[:2], ids=str)
def test_non_finite_gradient_shows_as_in_torch(bad, stages, device):
    params = make_params(device, torch.float64)
    ours, oracle = (
        fused_optim.SGD(params, **stages),
        Composed(torch.optim.SGD(wide := twins(params)), **stages),
    )
    set_grads(params, wide)
    params[1].grad[7] = wide[1].grad[7] = bad
    ours.step()
    oracle.step()
    assert_matches(ours, oracle, equal_nan=True)


@every_optimizer
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_skipped_step_changes_nothing(case, bad, device):
    optimizer = case.ours(
        params := make_params(device, torch.bfloat16), skip_nonfinite=True, ema_decay=0.5
    )
    train(optimizer)
    before = snapshot(optimizer)
    params[5].grad[-1, -1] = bad
    optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert not optimizer.grad_norm.isfinite()


def test_three_batches_of_four_equal_one_of_twelve(device):
    inputs, targets = torch.randn(2, 12, 5, dtype=torch.float64, device=device)

    def weights(parts):
        param = Parameter(torch.eye(5, dtype=torch.float64, device=device))
        optimizer = fused_optim.AdamW([param], lr=0.1, weight_decay=0.5, accumulation_steps=parts)
        for x, y in list(zip(inputs.chunk(parts), targets.chunk(parts), strict=True)) * 2:
            optimizer.zero_grad()
            (x @ param - y).square().mean().backward()
            optimizer.step()
        return param, optimizer.state[param]["step"]

    assert_close(weights(3), weights(1))


@pytest.mark.parametrize("name", ["Rprop", "ASGD"])
def test_first_update_takes_the_lr_of_its_time(name, device):
    params = make_params(device, torch.float64)
    ours, oracle = (
        Case(name).ours(params, accumulation_steps=2),
        Composed(Case(name).oracle(twins(params)), accumulation_steps=2),
    )
    for lr in (0, 0.1, 0.2, 0.3):
        ours.param_groups[0]["lr"] = oracle.param_groups[0]["lr"] = lr
        train(ours, oracle)
    assert_matches(ours, oracle)


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_with_every_stage(fused, device):
    """A call that overflows does not count towards the window."""
    params = make_params(device)
    ours, oracle = (
        ADAMW.ours(params, fused=fused, **ALL),
        Composed(ADAMW.oracle(wide := twins(params)), **ALL),
    )
    scaler = torch.amp.GradScaler(device.type)
    for index in range(12):
        set_grads(params, wide)
        scaled_step(scaler, ours, overflow=index in (0, 4, 9))
        if index not in (0, 4, 9):
            oracle.step()
    assert_matches(ours, oracle)


@every_optimizer
def test_first_call_makes_all_state(case):
    optimizer = case.ours(params := make_params(), **ALL)
    train(optimizer, skip=(0,))
    keys = [set(optimizer.state[param]) for param in params]
    train(optimizer, steps=5)
    assert keys == [set(optimizer.state[param]) for param in params]
    assert set(optimizer.state) == set(params)


def test_group_added_in_mid_window_joins_it(device):
    early, late = (Parameter(torch.zeros(2, device=device)) for _ in range(2))
    optimizer = fused_optim.SGD([early], lr=1, accumulation_steps=4)
    early.grad = late.grad = torch.ones_like(early)
    for call in range(4):
        if call == 3:
            optimizer.add_param_group({"params": [late]})
        optimizer.step()
    assert (early.tolist(), late.tolist()) == ([-1, -1], [-0.25, -0.25])


def test_parameter_frozen_in_mid_window_keeps_its_share(device):
    param = Parameter(torch.zeros(2, device=device))
    optimizer = fused_optim.SGD([param], lr=1, accumulation_steps=2)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.requires_grad_(False).grad = None
    optimizer.step()
    assert param.tolist() == [-0.5, -0.5]


@every_optimizer
def test_frozen_parameter_has_an_average_and_may_thaw(case, device):
    params = make_params(device, torch.float64)
    stages = {"ema_decay": 0.5, "accumulation_steps": 2}
    ours, oracle = (
        case.ours(params, **stages),
        Composed(case.oracle(wide := twins(params)), **stages),
    )
    params[0].requires_grad_(False)
    for _ in range(4):
        train(ours, oracle, skip=(0,))
        params[0].data += 1
        wide[0].data += 1
    ours.load_state_dict(through_a_file(ours))
    params[0].requires_grad_(True)
    train(ours, oracle, steps=4)
    assert_matches(ours, oracle)


def test_average_can_advance_on_every_call(device):
    class EveryCall(fused_optim.SGD):
        _rule = fused_optim._rule.Rule(
            "sgd", stages={"ema_every_call": fused_optim._rule.constant(True)}
        )

    param = Parameter(torch.zeros(1, device=device))
    param.grad = torch.ones_like(param)
    optimizer, averages = EveryCall([param], lr=1, accumulation_steps=2, ema_decay=0.5), []
    for _ in range(3):
        optimizer.step()
        averages.append(optimizer.state[param]["ema"].item())
    assert averages == [0, -0.5, -0.75]


def test_ema_weights(device):
    optimizer = fused_optim.SGD(params := make_params(device, torch.bfloat16), lr=1, ema_decay=0.5)
    train(optimizer, steps=2)
    before = snapshot(optimizer)

    def evaluate_and_step():
        with optimizer.ema_weights():
            assert_identical(
                [param.detach() for param in params],
                [optimizer.state[param]["ema"].bfloat16() for param in params],
            )
            assert not torch.equal(params[1], before["params"][1])
            optimizer.step()

    with pytest.raises(RuntimeError, match=r"inside ema_weights\(\)"):
        evaluate_and_step()
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
    with (
        pytest.raises(RuntimeError, match="made with ema_decay"),
        fused_optim.SGD(params).ema_weights(),
    ):
        pass


@every_optimizer
@pytest.mark.parametrize("how", COPIES)
def test_resume_in_mid_window_is_bit_identical(case, how, device):
    unbroken = case.ours(make_params(device, torch.bfloat16), **ALL)
    train(unbroken, steps=4, skip=(1,))
    resumed = COPIES[how](case, unbroken)
    train(unbroken, resumed, steps=6)
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_torch_checkpoint_keeps_the_options():
    params = make_params(dtype=torch.float64)
    train(theirs := ADAMW.oracle(params), steps=2)
    ours = ADAMW.ours(clones(params), **ALL)
    ours.load_state_dict(through_a_file(theirs))
    train(ours, oracle := Composed(theirs, **ALL), steps=6)
    assert_matches(ours, oracle)


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0},
        {"max_grad_norm": float("nan")},
        {"max_grad_norm": True},
        {"max_grad_value": -1},
        {"skip_nonfinite": "yes"},
        {"accumulation_steps": 0},
        {"accumulation_steps": 2.5},
        {"ema_decay": 1.1},
        {"ema_overwrite_every": 3},
        {"ema_overwrite_every": 0, "ema_decay": 0.5},
    ],
    ids=str,
)
def test_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fused_optim.Adam(make_params(), **options)


def test_options_cannot_differ_between_groups():
    a, b = make_params(shapes=[(1,), (1,)])
    with pytest.raises(ValueError, match="max_grad_norm applies to the whole optimizer"):
        fused_optim.Adam(
            [{"params": [a]}, {"params": [b], "max_grad_norm": 2.0}], max_grad_norm=1.0
        )
    optimizer = fused_optim.Adam([{"params": [a]}, {"params": [b]}], max_grad_norm=1.0)
    with pytest.raises(ValueError, match="ema_decay applies to the whole optimizer"):
        optimizer.add_param_group({"params": make_params(), "ema_decay": 0.5})
    optimizer.param_groups[1]["max_grad_norm"] = 2.0
    with pytest.raises(ValueError, match="max_grad_norm applies to the whole optimizer"):
        train(optimizer)
