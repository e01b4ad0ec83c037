"""A checkpoint that its reader would misunderstand gives an error, and never a wrong step."""

import copy

import pytest
import torch

import fused_optim
from copies import reopened, through_a_file
from formats import INT8
from fused_optim import apex
from helpers import assert_identical, clones, make_params, params_of, set_grads, snapshot, train
from originals import original

SHAPES = [(3, 8), (2, 3, 16)]
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9}}
PATHS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
HAVE_FUSED = ("SGD", "Adam", "AdamW", "Adagrad")
WITH_CODES = (*HAVE_FUSED, "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam")
NOT_A_TENSOR = (AttributeError, TypeError, RuntimeError, OverflowError)


def trained(name, shapes=SHAPES, module=fused_optim, **options):
    optimizer = getattr(module, name)(make_params(shapes=shapes), **OPTIONS.get(name, {}) | options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    train(optimizer, steps=2)
    return optimizer


@pytest.mark.parametrize(
    ("name", "path"),
    [
        (name, path)
        for name in WITH_CODES
        for path in PATHS
        if path != "fused" or name in HAVE_FUSED
    ],
)
def test_torch_cannot_step_on_int8_state(name, path):
    ours = trained(name, **PATHS[path], **INT8)  # the checkpoint's groups choose the path
    theirs = getattr(torch.optim, name)(clones(params_of(ours)))
    theirs.load_state_dict(through_a_file(ours, weights_only=True))
    with pytest.raises(NOT_A_TENSOR):
        train(theirs)
    theirs.load_state_dict(reopened(ours.torch_state_dict()))
    train(theirs)


@pytest.mark.parametrize("name", ["SparseAdam", "ASGD", "Rprop"])
def test_the_other_namesakes_save_no_bare_codes(name):
    optimizer = getattr(fused_optim, name)(params := make_params(shapes=SHAPES), **INT8)
    for param in params:
        param.grad = torch.ones_like(param).to_sparse(1)
    optimizer.step()
    states = optimizer.state_dict()["state"].values()
    assert torch.int8 not in {getattr(each, "dtype", None) for s in states for each in s.values()}


@pytest.mark.parametrize("name", ["Lion", "ADOPT", "Adan"])
def test_nor_can_other_libraries(name):
    ours = trained(name, **INT8)
    theirs = original(name, clones(params_of(ours)), lr=0.01)
    checkpoint = through_a_file(ours)
    checkpoint["param_groups"] = theirs.state_dict()["param_groups"]
    theirs.load_state_dict(checkpoint)
    with pytest.raises(NOT_A_TENSOR):
        train(theirs)


def test_nor_can_a_rule_that_updates_out_of_place():
    momentum = through_a_file(trained("SGD", **INT8))["state"][0]["momentum_buffer"]
    for factor in (0.9, torch.tensor(0.9)):
        with pytest.raises(NOT_A_TENSOR):
            factor * momentum + torch.ones(3, 8)


def test_codes_are_hidden_after_the_group_has_turned_to_another_dtype():
    optimizer = trained("Adam", **INT8)
    optimizer.param_groups[0]["state_dtype"] = "float32"
    assert not isinstance(optimizer.state_dict()["state"][0]["exp_avg"], torch.Tensor)


def combined(params):
    lion = fused_optim.Lion(params[1:], **INT8)
    return fused_optim.Combined([fused_optim.SGD(params[:1], momentum=0.9, **INT8), lion])


MAKERS = {
    "AdamW": lambda params: fused_optim.AdamW(params, **INT8),
    "Combined": combined,
    "FusedAdam": lambda params: apex.FusedAdam(params, **INT8),
    "FusedSGD": lambda params: apex.FusedSGD(params, lr=0.1, momentum=0.9, **INT8),
    "FusedNovoGrad": lambda params: apex.FusedNovoGrad(params, **INT8),
}


@pytest.mark.parametrize("name", MAKERS)
def test_our_classes_resume_from_it(name):
    train(unbroken := MAKERS[name](make_params(shapes=SHAPES)), steps=2)
    checkpoint = through_a_file(unbroken, weights_only=True)
    for state in checkpoint["state"].values():
        assert not any(getattr(value, "ndim", 0) for value in state.values())
    resumed = MAKERS[name](clones(params_of(unbroken)))
    resumed.load_state_dict(checkpoint)
    train(unbroken, resumed, steps=2)
    assert_identical(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_codes_survive_being_loaded_and_saved_by_torch(dtype):
    ours = fused_optim.Adam(params := make_params(dtype=dtype, shapes=SHAPES), **INT8)
    train(ours, steps=2)
    before = snapshot(ours)
    (theirs := torch.optim.Adam(params)).load_state_dict(through_a_file(ours))
    ours.load_state_dict(through_a_file(theirs))
    assert_identical(snapshot(ours), before)


def test_accelerate_prepares_an_optimizer_that_has_codes():
    from accelerate import Accelerator

    expected = copy.deepcopy(optimizer := trained("AdamW", **INT8))
    prepared = Accelerator(cpu=True).prepare(optimizer)
    prepared.load_state_dict(through_a_file(prepared))
    train(expected, prepared)
    assert_identical(snapshot(optimizer), snapshot(expected))


def test_codes_are_refused_where_torch_steps():
    checkpoint = through_a_file(trained("Adam", **INT8))
    checkpoint["param_groups"][0]["differentiable"] = True
    optimizer = fused_optim.Adam(make_params(shapes=SHAPES), state_dtype=None)
    with pytest.raises(ValueError, match="is int8, but torch's own code steps"):
        optimizer.load_state_dict(checkpoint)


def test_a_checkpoint_written_straight_into_the_state():
    """As ZeroRedundancyOptimizer does. A parameter with no gradient keeps it in that form."""
    expected = copy.deepcopy(written := trained("Adam", **INT8))
    for param, state in zip(
        params_of(written), through_a_file(written)["state"].values(), strict=True
    ):
        written.state[param] = state
    for skip in [(1,), ()]:
        set_grads(params_of(expected), params_of(written), skip=skip)
        expected.step()
        written.step()
        assert_identical(snapshot(written), snapshot(expected))
        assert_identical(written.torch_state_dict()["state"], expected.torch_state_dict()["state"])


@pytest.mark.parametrize(
    ("reader", "writer"),
    [
        *[
            (reader, writer)
            for reader in ("AdamW", "Lion", "LAMB")
            for writer in ("Prodigy", "Adan", "AdEMAMix")
        ],
        ("Lion", "AdamW"),
        ("Lion", "Adamax"),
        ("Lion", "NovoGrad"),
        ("SGD", "ScheduleFreeSGD"),
        ("SGD", "Ftrl"),
    ],
)
def test_state_of_another_rule_is_refused(reader, writer):
    optimizer, checkpoint = trained(reader), through_a_file(trained(writer))
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=rf"as that of {writer[:4]}\w* does.* to {reader}\."):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("name", ["Prodigy", "Adan"])
@pytest.mark.parametrize("cls", [fused_optim.AdamW, apex.FusedAdam])
def test_and_so_is_that_of_its_own_library(cls, name):
    train(theirs := original(name, params := make_params(shapes=SHAPES), lr=0.1), steps=2)
    with pytest.raises(ValueError, match="cannot load"):
        cls(params).load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    ("reader", "writer", "options"), [("Adam", "NAdam", {}), ("RAdam", "Adam", {"amsgrad": True})]
)
def test_namesakes_take_what_torch_takes(reader, writer, options):
    saved = trained(writer, module=torch.optim, **options)
    both = [getattr(each, reader)(clones(params_of(saved))) for each in (fused_optim, torch.optim)]
    for optimizer in both:
        optimizer.load_state_dict(through_a_file(saved))
    train(*both)
    torch.testing.assert_close(*map(params_of, both))


@pytest.mark.parametrize("name", ["AdamW", "Lion", "SGD"])
def test_own_entries_may_have_the_names_of_another_rule(name):
    optimizer = trained(name)
    own = {key: torch.ones(3, 8) for key in ("z", "s", "p0", "sum", "prev", "exp_avg_slow")}
    optimizer.state[first := params_of(optimizer)[0]].update(own)
    optimizer.load_state_dict(through_a_file(optimizer))
    assert_identical({key: optimizer.state[first][key] for key in own}, own)
