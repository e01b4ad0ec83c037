"""The rules that follow other libraries, against those libraries: every option, and checkpoints."""

import copy
import inspect
import json

import pytest
import torch
from torch.testing import assert_close

import fused_optim
from cases import Case
from composed import Composed
from copies import reopened, through_a_file
from helpers import assert_identical, clones, make_params, params_of, snapshot, train, twins
from originals import original, original_class, towards

SHAPES = [(3, 5), (64,), (), (2, 3, 11), (17, 67)]
# Parameters that have no gradient, step by step: one joins late, and a whole group sits out.
SKIPS = [(1,), (1,), (), (0, 4), (), (3, 4), (), range(5), (), (), (), ()]
GROUP_NUMBERS = ("step", "k", "weight_sum", "lr_max", "scheduled_lr", "d", "d_max", "d_numerator")

OPTIONS = {
    "AdamW": [{"cautious": True, "amsgrad": True, "betas": (0.8, 0.7)}, {"cautious": True}],
    "Lion": [{"maximize": True}, {"cautious": True, "weight_decay": 0.1}],
    "ADOPT": [
        {},
        {"clip_exp": None, "betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.1, "maximize": True},
        {"weight_decay": 0.1, "decoupled": True, "clip_exp": 0.1},
        {"weight_decay": 0.1, "cautious": True},
        {"weight_decay": 0.1, "decoupled": True, "corrected_weight_decay": True, "cautious": True},
    ],
    "Adan": [
        {},
        {"weight_decay": 0.1, "no_prox": True, "betas": (0.5, 0.7, 0.8), "eps": 0.1},
        {"weight_decay": 0.1, "cautious": True},
    ],
    "StableAdamW": [
        {"lr": 0.02},
        {"lr": 0.02, "weight_decay": 5e-4, "decouple_lr": True, "betas": (0.0, 0.5), "eps": 0.1},
        {"lr": 0.02, "weight_decay": 5e-4, "decouple_lr": True, "max_lr": 0.05},
    ],
    "AdEMAMix": [
        {},
        {"betas": (0.5, 0.8, 0.95), "alpha": 2.0, "eps": 0.1, "weight_decay": 0},
        {"lr": 0.02, "t_alpha": 7, "t_beta3": 5},
    ],
    "Prodigy": [
        {},
        {"betas": (0.0, 0.9), "d0": 1e-3, "d_coef": 2.0, "eps": 0.1},
        {"weight_decay": 0.1, "decouple": False, "beta3": 0.8, "safeguard_warmup": True},
        {"d0": 1e-3, "weight_decay": 0.1, "use_bias_correction": True, "growth_rate": 1.2},
    ],
    "ScheduleFreeAdamW": [
        {},
        {"betas": (0.5, 0.8), "eps": 0.1, "r": 0.5, "weight_lr_power": 0.0},
        {"lr": 0.05, "weight_decay": 0.1, "warmup_steps": 7, "weight_lr_power": 1.5},
    ],
    "ScheduleFreeSGD": [
        {},
        {"lr": 0.5, "momentum": 0.6, "weight_decay": 0.1, "warmup_steps": 7, "r": 1.0},
    ],
}
EVERY = [Case(name, options) for name, each in OPTIONS.items() for options in each]
LAST = [Case(name, each[-1]) for name, each in OPTIONS.items()]
CARRYING = [case for case in LAST if getattr(fused_optim, case.name)._rule.carried]

every_class = pytest.mark.parametrize("case", LAST, ids=lambda case: case.name)
every_carrying = pytest.mark.parametrize("case", CARRYING, ids=lambda case: case.name)


def two_groups(params):
    return [{"params": params[:3]}, {"params": params[3:]}]


def pair(case, device="cpu", **stages):
    """Bitsandbytes computes in fp32, whatever it is given."""
    params = make_params(
        device, torch.float32 if case.name == "AdEMAMix" else torch.float64, SHAPES
    )
    copies = twins(params, lambda param: param.detach().to("cpu", copy=True))
    theirs = original(case.name, two_groups(copies), **case.options)
    return case.ours(two_groups(params), **stages), Composed(theirs, **stages) if stages else theirs


def run(*optimizers, skips=SKIPS):
    """The lr rises and falls."""
    targets = [torch.ones(shape) for shape in SHAPES]
    for index, skip in enumerate(skips):
        towards(targets, *map(params_of, optimizers), skip=skip)
        for optimizer in optimizers:
            optimizer.step()
            for group in optimizer.param_groups:
                group["lr"] *= 1.25 if index % 3 else 0.5


def assert_follows(ours, theirs):
    double = params_of(ours)[0].dtype == torch.float64
    limits = {"rtol": 1e-9, "atol": 1e-13} if double else {}
    assert_close(params_of(ours), params_of(theirs), check_device=False, **limits)
    for group, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        for key in other.keys() & GROUP_NUMBERS:
            assert float(group[key]) == pytest.approx(float(other[key]), rel=1e-9), key


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_every_option_and_a_checkpoint_each_way(case, device):
    ours, theirs = pair(case, device)
    run(ours, theirs)
    assert_follows(ours, theirs)

    # New optimizers know nothing of the options but what the checkpoints say.
    plain = Case(case.name, {"lr": 1.0})
    resumed = plain.ours(two_groups(clones(params_of(ours))))
    resumed.load_state_dict(through_a_file(theirs))
    returned = original(case.name, two_groups(clones(params_of(theirs))), lr=1.0)
    returned.load_state_dict(reopened(ours.torch_state_dict()))
    run(theirs, resumed, returned, ours)
    assert_follows(resumed, theirs)
    assert_follows(ours, returned)


def test_prodigy_does_learn_in_those_runs():
    for options in OPTIONS["Prodigy"]:
        ours, _ = pair(Case("Prodigy", options))
        run(ours, skips=SKIPS * 2)
        assert ours.param_groups[1]["d"] > 2 * ours.defaults["d0"]


@pytest.mark.parametrize("options", OPTIONS["AdEMAMix"], ids=str)
def test_ademamix_in_float64(options, device):
    """Bitsandbytes' own reference. It applies a warm-up again for each tensor of a group."""
    from bitsandbytes.optim.ademamix import _ReferenceAdEMAMix

    params = make_params(device, torch.float64, SHAPES)
    ours = fused_optim.AdEMAMix(params, **options)
    theirs = _ReferenceAdEMAMix([{"params": [each]} for each in twins(params)], **options)
    train(ours, theirs, steps=12)
    assert_close(params, params_of(theirs), rtol=1e-10, atol=1e-12, check_device=False)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name not in ("AdamW", "Lion")])
def test_arguments_and_defaults_are_the_librarys(name):
    ours = inspect.signature(getattr(fused_optim, name)).parameters
    theirs = inspect.signature(original_class(name)).parameters
    names = ["cautious" if key == "caution" else key for key in theirs]
    assert list(ours)[: len(names)] == names
    for key, other in zip(names, theirs.values(), strict=True):
        assert key == "foreach" or ours[key].default == other.default, key


@every_carrying
def test_only_steps_that_count_advance_a_groups_numbers(case, device):
    """In the third window the second group has no gradient at all."""
    ours, theirs = pair(case, device, accumulation_steps=2, skip_nonfinite=True, max_grad_norm=2.0)
    targets = [torch.ones(shape) for shape in SHAPES]
    for call in range(16):
        towards(targets, params_of(ours), params_of(theirs), skip=(3, 4) * (call // 2 == 2))
        if call in (2, 9):
            for optimizer in (ours, theirs):
                params_of(optimizer)[0].grad[0, 0] = torch.inf
        ours.step()
        theirs.step()
    assert_follows(ours, theirs)
    assert ours.param_groups[1].get("k", ours.param_groups[1].get("step")) == 6


@every_carrying
def test_an_overflow_under_grad_scaler_is_no_step(case, device):
    optimizer = case.ours(params := make_params(device), fused=True)
    scaler = torch.amp.GradScaler(device.type)
    for factor in (1.0, torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(factor * sum(param.square().sum() for param in params)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.param_groups[0].get("k", optimizer.param_groups[0].get("step")) == 2


@every_carrying
def test_numbers_in_tensors_advance_in_place_and_are_saved_as_numbers(case, device):
    """As they are beside parameters on a GPU."""
    ours, theirs = pair(case, device)
    for group in ours.param_groups:
        group.update(
            {
                key: torch.tensor(group[key], dtype=torch.float64, device=device)
                for key in ours._rule.carried
            }
        )
    held = {key: ours.param_groups[0][key] for key in ours._rule.carried}
    run(ours, theirs)
    assert_follows(ours, theirs)
    assert all(ours.param_groups[0][key] is tensor for key, tensor in held.items())
    json.dumps(ours.state_dict()["param_groups"])


@every_carrying
def test_a_group_that_is_added_late(case):
    params = make_params("cpu", torch.float64, SHAPES)
    copies = twins(params)
    ours, theirs = case.ours(params[:3]), original(case.name, copies[:3], **case.options)
    train(ours, theirs, steps=3)
    ours.add_param_group({"params": params[3:]})
    theirs.add_param_group({"params": copies[3:]})
    run(ours, theirs)
    assert_close(params, copies, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("calls_step", [False, True])
@pytest.mark.parametrize("name", ["Adan", "StableAdamW", "ScheduleFreeAdamW"])
def test_step_in_backward_counts_each_group_once(name, calls_step):
    ours, theirs = pair(Case(name, OPTIONS[name][-1]))
    with fused_optim.step_in_backward(ours):
        for used in (5, 3, 5, 5):
            theirs.zero_grad()
            for optimizer in (ours, theirs):
                sum(param.sin().sum() for param in params_of(optimizer)[:used]).backward()
            theirs.step()
            if calls_step:
                ours.step()
    assert_follows(ours, theirs)


@every_class
def test_in_a_combined(case, device):
    ours, theirs = pair(case, device)
    other = fused_optim.SGD(make_params(device), lr=0.1)
    combined = fused_optim.Combined([other, ours])
    for _ in range(2):
        combined.load_state_dict(through_a_file(combined))
        for skip in SKIPS[:6]:
            towards(
                [torch.ones(shape) for shape in SHAPES],
                params_of(ours),
                params_of(theirs),
                skip=skip,
            )
            combined.step()
            theirs.step()
    assert_follows(ours, theirs)


@every_carrying
def test_numbers_left_in_a_group_by_another_optimizer_are_not_read(case):
    params = make_params()
    train(case.ours(groups := [{"params": params}]), steps=3)
    again, new = case.ours(groups), case.ours(clones(params))
    train(again, new, steps=3)
    assert_identical(snapshot(again), snapshot(new))


@every_class
def test_another_kind_of_checkpoint_is_refused(case):
    other = fused_optim.Adadelta(params := make_params())
    train(other)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        case.ours(params).load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("Prodigy", "slice_p", 11),
        ("Prodigy", "fsdp_in_use", True),
        ("Prodigy", "d0", 0),
        ("AdEMAMix", "optim_bits", 8),
        ("AdEMAMix", "is_paged", True),
        ("AdEMAMix", "betas", (0.9, 0.999)),
        ("StableAdamW", "kahan_sum", True),
        ("StableAdamW", "gradient_release", True),
        ("ADOPT", "differentiable", True),
        ("ADOPT", "caution", True),
        ("Adan", "betas", (0.9, 0.999)),
        ("ScheduleFreeSGD", "momentum", 0),
    ],
)
def test_what_is_left_out_is_refused_by_name(name, argument, value):
    with pytest.raises((ValueError, TypeError), match=argument):
        getattr(fused_optim, name)(make_params(), lr=0.1, **{argument: value})


@pytest.mark.parametrize(
    ("name", "key", "value", "text"),
    [
        ("ADOPT", "corrected_weight_decay", True, "needs the peak lr"),
        ("ScheduleFreeSGD", "momentum", 0, "Invalid momentum"),
        ("ScheduleFreeAdamW", "betas", (1.0, 0.9), "Invalid beta1"),
    ],
)
def test_what_has_no_result_is_refused_in_a_group_too(name, key, value, text):
    cls = getattr(fused_optim, name)
    with pytest.raises(ValueError, match=text):
        cls(make_params(), lr=0, **{key: value})
    with pytest.raises(ValueError, match=text):
        cls([{"params": make_params(), "lr": 0.1, key: value}], lr=0)


def test_checkpoints_in_forms_that_are_left_out_are_refused():
    params = make_params(shapes=[(64, 64)])
    for name, options, cause in [
        ("Prodigy", {"slice_p": 11}, "slice_p"),
        ("AdEMAMix", {"optim_bits": 8}, "optim_bits"),
        ("Lion", {"corrected_weight_decay": True}, "corrected_weight_decay"),
    ]:
        train(theirs := original(name, params, **options))
        with pytest.raises(ValueError, match=cause):
            getattr(fused_optim, name)(params).load_state_dict(theirs.state_dict())


def test_adan_restarts():
    ours, theirs = pair(LAST[3])
    for _ in range(2):
        run(ours, theirs)
        ours.restart_opt()
        theirs.restart_opt()
    run(ours, theirs)
    assert_follows(ours, theirs)


class TestCaution:
    @pytest.mark.parametrize("name", ["AdamW", "Lion", "ADOPT", "Adan"])
    def test_is_chosen_for_each_group(self, name, device):
        cls, params = getattr(fused_optim, name), make_params(device, shapes=SHAPES)
        copies = clones(params)
        mixed = cls([{"params": params[:3]}, {"params": params[3:], "cautious": True}])
        singles = cls(copies[:3]), cls(copies[3:], cautious=True)
        for _ in range(4):
            towards([torch.ones(shape) for shape in SHAPES], params, copies)
            for optimizer in (mixed, *singles):
                optimizer.step()
        assert_identical(params, copies)

    def test_leaves_no_trace_when_off(self):
        params = make_params()
        ours, theirs = fused_optim.AdamW(params, cautious=False), torch.optim.AdamW(params)
        assert ours.state_dict() == theirs.state_dict()

    def test_is_not_read_by_a_class_without_it(self):
        params = make_params()
        left, plain = (
            fused_optim.Adam([{"params": params, "cautious": True}]),
            fused_optim.Adam(clones(params)),
        )
        train(left, plain, steps=3)
        assert_identical(snapshot(left), snapshot(plain))

    def test_timms_key_in_a_group_is_not_ignored(self):
        with pytest.raises(ValueError, match="'cautious'"):
            fused_optim.Lion([{"params": make_params(), "caution": True}])

    def test_torchs_code_cannot_stand_in(self):
        with pytest.raises(RuntimeError, match="no cautious"):
            train(fused_optim.AdamW(make_params(), cautious=True, differentiable=True))


class TestProdigy:
    def test_one_d_for_all_dtypes_and_groups(self, device):
        params = [
            make_params(device, dtype, [(9, 5)])[0] for dtype in (torch.float32, torch.float64)
        ]
        copies = twins(params)
        ours = fused_optim.Prodigy([{"params": [each]} for each in params], d0=1e-2)
        theirs, history = original("Prodigy", copies, d0=1e-2), []
        for _ in range(10):
            towards([torch.ones(9, 5)] * 2, params, copies)
            ours.step()
            theirs.step()
            history.append(float(ours.param_groups[1]["d"]))
        assert history[-1] == pytest.approx(theirs.param_groups[0]["d"], rel=1e-4)
        assert history[-1] > 10 * history[0]

    def test_a_group_with_no_lr_stands_still_and_adds_nothing(self):
        params = make_params("cpu", torch.float64, SHAPES)
        copies = twins(params)
        ours, theirs = (
            make([{"params": each[:3]}, {"params": each[3:], "lr": 0.0}])
            for make, each in [(fused_optim.Prodigy, params), (original_class("Prodigy"), copies)]
        )
        frozen = clones(params[3:])
        run(ours, theirs, skips=[()] * 8)
        assert_follows(ours, theirs)
        assert_identical(params[3:], frozen)

    def test_weights_that_start_at_zero_load(self):
        """Prodigyopt keeps their p0 as a single number."""
        theirs = original("Prodigy", copies := twins(map(torch.zeros, SHAPES)))
        run(theirs)
        ours = fused_optim.Prodigy(clones(copies))
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
        run(ours, theirs)
        assert_follows(ours, theirs)

    def test_refusals(self):
        params = make_params()
        before = clones(params)
        differing = [{"params": params[:3]}, {"params": params[3:], "d_coef": 2.0}]
        with pytest.raises(ValueError, match="d_coef must be the same in all"):
            train(fused_optim.Prodigy(differing))
        with pytest.raises(RuntimeError, match="Prodigy, whose step depends on every gradient"):
            fused_optim.step_in_backward(fused_optim.Prodigy(params))
        with pytest.raises(ValueError, match="only one member may be a Prodigy"):
            fused_optim.Combined([fused_optim.Prodigy([each]) for each in params])
        assert_identical(params, before)
