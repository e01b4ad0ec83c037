"""Master weights, stochastic rounding and compact state."""

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

import fused_optim
from cases import Case, every_case, every_namesake, every_optimizer
from composed import ALL
from copies import COPIES, through_a_file
from formats import INT8, KINDS
from fused_optim._native import _C, ISA
from fused_optim.apex import FusedAdam
from helpers import (
    BLOCK_SHAPES,
    HALVES,
    SHAPES,
    assert_identical,
    clones,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
    ulp,
)

every_kind = pytest.mark.parametrize("kind", KINDS)


def as_fp32(params):
    return twins(params, lambda param: param.detach().float())


@every_case
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_master_weights_follow_fp32_bit_for_bit(case, dtype, device):
    params = make_params(device, dtype)
    # On a GPU a sum's order depends on the layout. The average gives both runs the same one.
    stages = (
        {"ema_decay": 0.5, "ema_overwrite_every": 4}
        if case.takes_sums or dtype == torch.float16
        else {}
    )
    ours, exact = (
        case.ours(params, master_weights=True, **stages),
        case.ours(wide := as_fp32(params), **stages),
    )
    train(ours, exact, steps=6)
    assert_identical(
        [ours.master_weight(param) for param in params], [twin.detach() for twin in wide]
    )
    for param, twin in zip(params, wide, strict=True):
        assert_identical(
            (param.float() - twin).abs(), (twin.to(dtype).float() - twin).abs()
        )  # a nearest one


@pytest.mark.parametrize(
    "options",
    [{}, {"master_weights": True}, {"master_weights": True, "stochastic_rounding": True}],
    ids=str,
)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_small_updates_add_up(options, dtype, device):
    param = Parameter(torch.ones(2000, dtype=dtype, device=device))
    param.grad = torch.ones_like(param)
    optimizer = fused_optim.SGD([param], lr=1e-4, **options)
    for _ in range(100):
        optimizer.step()
    assert optimizer.master_weight(param).mean().item() == pytest.approx(0.99, abs=3e-4)


@pytest.mark.parametrize("how", COPIES)
def test_rounding_to_nearest_is_torchs_and_survives_a_copy(how, device):
    case, param = Case("SGD", {"lr": 1e-3}), Parameter(torch.ones(500, device=device).bfloat16())
    optimizer = COPIES[how](case, case.ours([param], stochastic_rounding=False))
    theirs = case.oracle(clones([param]))
    for _ in range(20):
        for each in (optimizer, theirs):
            params_of(each)[0].grad = torch.ones_like(param)
            each.step()
    assert_identical(params_of(optimizer), params_of(theirs))


@pytest.mark.parametrize("case", [Case("SGD"), Case("Adam"), Case("Lion")], ids=str)
def test_noise_goes_on_beyond_a_float32_count(case, device):
    param = Parameter(torch.ones(2000, dtype=torch.bfloat16, device=device))
    param.grad = torch.ones_like(param)
    optimizer = case.ours([param], lr=1e-4)
    optimizer.step()
    checkpoint = optimizer.state_dict()
    checkpoint["state"][0]["step"] = torch.tensor(2.0**24)
    if case.name == "Adam":
        checkpoint["state"][0] |= {key: torch.ones_like(param) for key in ("exp_avg", "exp_avg_sq")}
    optimizer.load_state_dict(checkpoint)
    for _ in range(1000):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.9, abs=0.005)
    assert param.max() < 1


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, -3.0, "max"])
def test_overwritten_weights_are_respected(dtype, value, device):
    (param,) = make_params(device, dtype, [(300,)])
    optimizer = fused_optim.SGD([param], lr=0.1, master_weights=True)
    train(optimizer)
    param.data.fill_(torch.finfo(dtype).max if value == "max" else value)
    expected = param.detach().clone()
    assert (
        (optimizer.master_weight(param) - expected).abs() <= ulp(expected.float(), dtype) / 2
    ).all()
    train(optimizer, scale=0)
    assert_identical(param.detach(), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_model_loaded_after_the_optimizer(dtype, device):
    saved = fused_optim.Adam(params := make_params(device, dtype), master_weights=True)
    train(saved, steps=2)
    resumed = fused_optim.Adam(fresh := make_params(device, dtype))
    resumed.load_state_dict(through_a_file(saved))
    for param, weights in zip(fresh, params, strict=True):
        param.data.copy_(weights)
    assert_identical(
        list(map(resumed.master_weight, fresh)), list(map(saved.master_weight, params))
    )


@every_optimizer
@every_kind
def test_stays_near_full_precision(case, kind, device):
    dtype, options = KINDS[kind]
    params = make_params(device, dtype, [(33, 72), (5,), (0,)])
    start = params[0].detach().float().clone()
    ours, exact = case.ours(params, **options), case.ours(wide := as_fp32(params))
    train(ours, exact, steps=10)
    rounding = 0 if "master" in kind else 2 * torch.finfo(dtype).eps * start.norm()
    assert (ours.master_weight(params[0]) - wide[0]).norm() <= 0.15 * (
        wide[0] - start
    ).norm() + rounding


@every_optimizer
@every_kind
@pytest.mark.parametrize("how", ["state_dict", "pickle"])
def test_resumed_run_is_bit_identical(case, kind, how, device):
    dtype, options = KINDS[kind]
    params = make_params(device, dtype, SHAPES[::2] + BLOCK_SHAPES)
    unbroken = case.ours(params, **options, **(ALL if how == "pickle" else {}))
    train(unbroken, steps=4)
    resumed = COPIES[how](case, unbroken)
    train(unbroken, resumed, steps=3)
    assert_identical(snapshot(resumed), snapshot(unbroken))


@every_kind
def test_same_bits_on_every_back_end_and_with_other_strides(kind, device):
    """So data-parallel replicas stay identical."""
    dtype, options = KINDS[kind]

    def run(device, strided):
        torch.manual_seed(2)
        optimizer = fused_optim.Adam(
            params := make_params(device, dtype, [(37, 56), (3, 1), (1, 8)]),
            amsgrad=True,
            **options,
        )
        for _ in range(4):
            set_grads(params)
            for param in params if strided else ():
                param.grad = param.grad.t().contiguous().t()
            optimizer.step()
        return snapshot(optimizer)

    here = [run(device, False), run(device, True)]
    _C.select_isa(ISA)
    assert_close(here, [run("cpu", False)] * 2, rtol=0, atol=0, check_device=False)


@every_namesake
@every_kind
def test_from_torch_and_back(case, kind):
    dtype, options = KINDS[kind]
    params = make_params(shapes=[(20, 32)])
    train(theirs := case.oracle(params), steps=3)
    ours = case.ours(twins(params, lambda param: param.detach().to(dtype, copy=True)), **options)
    ours.load_state_dict(through_a_file(theirs))
    if case.name == "Adam" and "state_dtype" in options:
        assert next(iter(ours.state.values()))["exp_avg"].dtype == options["state_dtype"]
    back = case.oracle(clones(params))
    back.load_state_dict(ours.torch_state_dict())
    assert back.param_groups[0].keys() == theirs.param_groups[0].keys()
    expected = theirs.state_dict()["state"][0]
    assert_close(
        {key: back.state_dict()["state"][0][key] for key in expected},
        expected,
        rtol=0.125,
        atol=1e-4,
    )
    train(back, ours)


@pytest.mark.parametrize(
    ("options", "most"),
    [({"master_weights": True}, 8.3), ({}, 6.3)],
    ids=str,
)
def test_bytes_per_parameter(options, most):
    optimizer = fused_optim.AdamW(
        params := make_params(dtype=torch.bfloat16, shapes=[(512, 512), (512,)]), **INT8, **options
    )
    train(optimizer)
    tensors = [
        tensor
        for param in params
        for tensor in (param, param.grad, *optimizer.state[param].values())
    ]
    assert (
        most - 0.1
        < sum(tensor.untyped_storage().nbytes() for tensor in tensors) / (513 * 512)
        <= most
    )


@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": torch.float16},
        {"state_dtype": "int4"},
        {"master_weights": 1},
    ],
    ids=str,
)
def test_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fused_optim.Adam(make_params(), **options)


@pytest.mark.parametrize(
    ("key", "spoil", "cause"),
    [
        ("exp_avg", lambda codes: codes[:1], "shape"),
        ("exp_avg_scales", lambda scales: scales[:1], "shape"),
        ("master_weight", lambda bits: bits.double(), "dtype"),
    ],
)
def test_spoiled_compact_state(key, spoil, cause):
    optimizer = fused_optim.Adam(
        make_params(dtype=torch.bfloat16, shapes=[(3, 104)]), master_weights=True, **INT8
    )
    train(optimizer)
    (state,) = optimizer.state.values()
    state[key] = spoil(state[key])
    checkpoint = optimizer.state_dict()
    with pytest.raises(ValueError, match=f"'{key}' has {cause}"):
        optimizer.load_state_dict(checkpoint)
    with pytest.raises(RuntimeError, match=f"'{key}' .*{cause}"):
        optimizer.step()


def test_master_weights_after_a_cast_to_the_other_16_bit_format():
    optimizer = fused_optim.SGD(
        params := make_params(dtype=torch.bfloat16, shapes=[(9,)]), master_weights=True
    )
    train(optimizer)
    params[0].grad, params[0].data = None, params[0].data.half()
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, scale=0)
    assert_identical(optimizer.master_weight(params[0]), params[0].detach().float())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_apex_adam_has_master_weights_and_saves_them(dtype, device):
    params = make_params(device, dtype)
    ours, exact = FusedAdam(params, master_weights=True), FusedAdam(wide := as_fp32(params))
    train(ours, exact, steps=3)
    checkpoint, ours = through_a_file(ours), FusedAdam(params, master_weights=True)
    ours.load_state_dict(checkpoint)
    train(ours, exact, steps=3)
    assert_identical(
        [ours.master_weight(param) for param in params], [twin.detach() for twin in wide]
    )
