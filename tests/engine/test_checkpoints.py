"""Saving and loading, with torch's classes and with ours."""

import copy

import pytest
import torch

import fused_optim
from cases import every_namesake, every_optimizer
from composed import ALL
from copies import COPIES, through_a_file
from fused_optim import _state
from helpers import (
    HALVES,
    assert_identical,
    assert_matches,
    clones,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
)


@every_namesake
def test_crosses_to_torch_and_back_in_mid_training(case, device):
    params = make_params(device, torch.float64)
    unbroken, current = case.oracle(twins(params)), case.ours(params)
    for make in (case.oracle, case.ours, case.oracle, case.ours):
        train(unbroken, current, steps=3)
        checkpoint, current = through_a_file(current, map_location="cpu"), make(params)
        current.load_state_dict(checkpoint)
    train(unbroken, current, steps=3)
    assert_matches(current, unbroken, rtol=1e-7, atol=1e-7)  # torch's loader widens fp32 scalars


@every_namesake
def test_has_the_keys_of_torch(case):
    params = make_params(shapes=[(3, 5)])
    ours, theirs = (
        case.ours(params),
        getattr(torch.optim, case.name)(clones(params), **case.options),
    )
    train(ours, theirs)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    forms = [
        {key: (value.shape, value.dtype) for key, value in each.state_dict()["state"][0].items()}
        for each in (ours, theirs)
    ]
    if case.name == "SGD":
        del forms[0]["step"]
    assert forms[0] == forms[1]


@every_optimizer
@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_resumed_run_is_bit_identical(case, how, dtype, device):
    unbroken = case.ours(make_params(device, dtype))
    train(unbroken, steps=3)
    resumed = COPIES[how](case, unbroken)
    train(unbroken, resumed, steps=3)
    assert_identical(snapshot(resumed), snapshot(unbroken))


def trained_adam(cls=fused_optim.Adam, dtype=torch.float32, shape=(2, 3), **options):
    optimizer = cls(make_params(dtype=dtype, shapes=[shape]), **options)
    train(optimizer, steps=2)
    return optimizer


@pytest.mark.parametrize(
    ("saved", "param", "loaded"),
    [
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_no_saved_bit_is_lost(saved, param, loaded):
    checkpoint = trained_adam().state_dict()
    moment = checkpoint["state"][0]["exp_avg"] = torch.full((2, 3), 1.001, dtype=saved)
    optimizer = trained_adam(dtype=param)
    optimizer.load_state_dict(checkpoint)
    assert_identical(through_a_file(optimizer)["state"][0]["exp_avg"], moment.to(loaded))
    train(optimizer)


@pytest.mark.parametrize(
    "step", [2, 2.0, torch.tensor(2), torch.tensor([2.0]), torch.tensor(2.0).bfloat16()], ids=repr
)
@pytest.mark.parametrize("how", ["loaded", "assigned"])
def test_step_in_another_form(step, how):
    expected = trained_adam()
    optimizer = copy.deepcopy(expected)
    if how == "loaded":
        checkpoint = through_a_file(expected)
        checkpoint["state"][0]["step"] = step
        for key in ("maximize", "foreach", "capturable", "fused", "decoupled_weight_decay"):
            del checkpoint["param_groups"][0][key]
        optimizer.load_state_dict(checkpoint)
    else:
        optimizer.state[params_of(optimizer)[0]]["step"] = copy.deepcopy(step)
    train(expected, optimizer)
    assert_identical(params_of(optimizer), params_of(expected))


def test_state_takes_the_strides_of_its_parameter():
    checkpoint = trained_adam(shape=(2, 3, 4, 5)).state_dict()
    param = torch.nn.Parameter(torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last))
    optimizer = fused_optim.Adam([param])
    optimizer.load_state_dict(checkpoint)
    assert optimizer.state[param]["exp_avg"].stride() == param.stride()
    assert_identical(optimizer.state[param], checkpoint["state"][0])


@pytest.mark.parametrize(
    "buffer", [None, torch.eye(2), torch.eye(2).to_sparse()], ids=["none", "dense", "sparse"]
)
def test_sgd_buffer_as_torch_saves_it(buffer):
    param = torch.zeros(2, 2)
    optimizer = fused_optim.SGD([param], lr=1, momentum=0.5, dampening=0.5)
    optimizer.load_state_dict(
        optimizer.state_dict() | {"state": {0: {"momentum_buffer": copy.deepcopy(buffer)}}}
    )
    param.grad = torch.ones(2, 2)
    optimizer.step()
    assert param.tolist() == ([[-1, -1], [-1, -1]] if buffer is None else [[-1, -0.5], [-0.5, -1]])


def test_torch_checkpoint_keeps_eps_inside_sqrt():
    optimizer = fused_optim.RMSprop(make_params(), eps_inside_sqrt=True)
    optimizer.load_state_dict(torch.optim.RMSprop(make_params()).state_dict())
    assert optimizer.param_groups[0]["eps_inside_sqrt"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: state.update(exp_avg=torch.ones(3, 2)), r"'exp_avg' has shape \[3, 2\]"),
        (
            lambda state: state.update(exp_avg=torch.ones(2, 3).long()),
            "'exp_avg' has dtype torch.int64",
        ),
        (
            lambda state: state.update(exp_avg=torch.ones(2, 3, device="meta")),
            "'exp_avg' has no data",
        ),
        (lambda state: state.update(step=torch.ones(2)), "'step' must be a single number"),
        (lambda state: state.pop("exp_avg"), "another kind of optimizer"),
    ],
)
def test_bad_checkpoint_changes_nothing(spoil, cause):
    checkpoint = trained_adam(lr=0.5).state_dict()
    spoil(checkpoint["state"][0])
    optimizer = trained_adam()
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=rf"param_groups\[0\]\['params'\]\[0\].*{cause}"):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_load_hooks_see_plain_tensors_and_may_change_them():
    optimizer, seen = trained_adam(), []

    def double(_, checkpoint):
        checkpoint["state"] = {0: {key: 2 * value for key, value in checkpoint["state"][0].items()}}

    optimizer.register_load_state_dict_pre_hook(double)
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(o.state_dict()["state"][0]["step"].item())
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [4]


def test_loaded_groups_share_nothing_with_the_checkpoint():
    checkpoint = trained_adam().state_dict()
    lr, tags = torch.tensor(0.5), ["first"]
    checkpoint["param_groups"][0] |= {"lr": lr, "tags": (tags,)}
    optimizer = trained_adam()
    optimizer.load_state_dict(checkpoint)
    lr.zero_()
    tags.clear()
    (group,) = optimizer.param_groups
    assert (group["lr"], group["tags"]) == (0.5, (["first"],))
    assert checkpoint["param_groups"][0]["params"] == [0]


def test_hooks_keep_their_order_around_a_failed_load():
    optimizer, seen = trained_adam(state_dtype="bfloat16"), []
    with pytest.raises(ValueError, match="has shape"):
        optimizer.load_state_dict(trained_adam(shape=(4,)).state_dict())

    def note(_, checkpoint):
        seen.append(checkpoint["param_groups"][0]["state_dtype"])

    for prepend in (False, True):
        optimizer.register_state_dict_post_hook(note, prepend=prepend)
        optimizer.register_load_state_dict_pre_hook(note, prepend=prepend)
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["bfloat16"] * 4  # as in the file, and not as in the live group


def test_a_later_base_class_still_saves_and_loads():
    class WithNote(torch.optim.Optimizer):
        def state_dict(self):
            return super().state_dict() | {"note": "kept"}

        def load_state_dict(self, state_dict):
            self.note = state_dict["note"]
            super().load_state_dict(state_dict)

    optimizer = trained_adam(type("Noted", (fused_optim.Adam, WithNote), {}))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.note == "kept"


def test_rmsprop_checkpoint_from_before_centered():
    optimizer = fused_optim.RMSprop(make_params())
    train(optimizer)
    checkpoint = through_a_file(optimizer)
    del checkpoint["param_groups"][0]["centered"]
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["centered"] is False


def storages(states):
    return [state["step"].untyped_storage().data_ptr() for state in states.values()]


@pytest.mark.parametrize("shares_a_count", [False, True])
def test_loaded_counters_are_their_own(shares_a_count, device):
    source, optimizer = (fused_optim.Adam(make_params(device)) for _ in range(2))
    train(source, steps=2)
    checkpoint = source.state_dict()
    if shares_a_count:
        count = torch.tensor(2.0)
        for state in checkpoint["state"].values():
            state["step"] = count
    before = {key: dict(state) for key, state in checkpoint["state"].items()}
    optimizer.load_state_dict(checkpoint)
    own = set(storages(optimizer.state)) - set(storages(checkpoint["state"]))
    assert len(own) == len(params_of(optimizer))
    assert all(state["step"].device == device for state in optimizer.state.values())
    train(optimizer)
    assert [state["step"].item() for state in optimizer.state.values()] == [3] * len(own)
    assert checkpoint["state"].keys() == before.keys()
    for key, state in checkpoint["state"].items():
        assert all(state[name] is value for name, value in before[key].items())
        assert state["step"] == 2


def test_counters_copied_in_a_batch_share_no_storage(device):
    copies = _state.copy_counters([torch.tensor(float(count)) for count in range(3)], device)
    assert_identical(copies, [torch.tensor(float(count), device=device) for count in range(3)])
    assert len({each.untyped_storage().data_ptr() for each in copies}) == 3


def test_entries_of_others_are_loaded_as_torch_loads_them():
    checkpoint = through_a_file(trained_adam())
    checkpoint["state"][0] |= {"mask": [torch.ones(2).double()], "note": None}
    checkpoint["state"]["tally"] = 7
    loaded = []
    for cls in (fused_optim.Adam, torch.optim.Adam):
        optimizer = trained_adam(cls)
        optimizer.load_state_dict(checkpoint)
        loaded.append(optimizer.state_dict()["state"])
    assert_identical(*loaded)


def test_a_bad_state_after_good_ones_changes_nothing():
    optimizer = fused_optim.Adam(make_params(shapes=[(2, 3)] * 3))
    train(optimizer)
    checkpoint = through_a_file(optimizer)
    checkpoint["state"][2]["exp_avg_sq"] = torch.ones(1, 3)
    train(optimizer)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"\['params'\]\[2\].*has shape \[1, 3\]"):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(optimizer), before)


def test_sparse_adam_save_hooks_see_whole_counts_and_may_wrap_the_checkpoint():
    param = torch.ones(2)
    param.grad = torch.ones(2).to_sparse()
    optimizer = fused_optim.SparseAdam([param])
    optimizer.step()
    optimizer.register_state_dict_post_hook(lambda _, checkpoint: {"wrapped": checkpoint})
    assert type(optimizer.state_dict()["wrapped"]["state"][0]["step"]) is int
    assert isinstance(optimizer.state[param]["step"], torch.Tensor)


def test_sparse_adam_steps_after_a_checkpoint_turns_accumulation_off():
    param = torch.ones(2)
    param.grad = torch.ones(2).to_sparse()
    optimizer = fused_optim.SparseAdam([param])
    optimizer.param_groups[0]["accumulation_steps"] = 2
    checkpoint = optimizer.state_dict()
    checkpoint["param_groups"][0]["accumulation_steps"] = None
    optimizer.load_state_dict(checkpoint)
    optimizer.step()
    assert (param < 1).all()


def test_adagrad_with_a_repeated_parameter_only_warns_as_torch_does():
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = fused_optim.Adagrad(make_params(shapes=[(2,)]) * 2, ema_decay=0.5)
    assert optimizer.state_dict()["state"] == {}


@every_optimizer
def test_loaded_in_inference_mode(case):
    params = make_params(dtype=torch.bfloat16)
    options = {"lr": torch.tensor(0.01), "master_weights": True, **ALL}
    train(saved := case.ours(params, **options), steps=4)
    resumed = case.ours(clones(params), **options)
    with torch.inference_mode():
        resumed.load_state_dict(through_a_file(saved))
    resumed.param_groups[0]["lr"].fill_(0.01)  # as a scheduler does
    train(saved, resumed, steps=2)
    assert_identical(snapshot(resumed), snapshot(saved))


def test_sparse_adam_saves_entries_of_others():
    optimizer = fused_optim.SparseAdam(make_params())
    optimizer.state["note"] = 1
    assert optimizer.state_dict()["state"] == optimizer.torch_state_dict()["state"] == {"note": 1}


def test_checkpoint_of_torchao_is_refused_by_name():
    from torchao.optim.subclass_8bit import OptimState8bit

    optimizer = trained_adam(shape=(256,))
    checkpoint = through_a_file(optimizer)
    checkpoint["state"][0]["exp_avg"] = OptimState8bit.zeros((256,))
    with pytest.raises(ValueError, match=r"'exp_avg' is a OptimState8bit.*dequantize"):
        optimizer.load_state_dict(checkpoint)
    checkpoint["state"][0]["exp_avg"] = checkpoint["state"][0]["exp_avg"].dequantize()
    optimizer.load_state_dict(checkpoint)


@every_optimizer
def test_first_state_does_not_depend_on_the_other_parameters(case):
    """Most is made in imitation of an earlier parameter's."""
    params = [
        torch.nn.Parameter(torch.randn(shape, dtype=dtype).permute(order))
        for dtype in (torch.float32, torch.bfloat16)
        for shape, order in [((3, 5), (0, 1)), ((4, 6), (1, 0)), ((2, 8), (0, 1))]
    ]
    alone = clones(params)
    set_grads(params, alone)
    together = case.ours(params)
    together.step()
    for param, twin in zip(params, alone, strict=True):
        (optimizer := case.ours([twin])).step()
        forms = [
            {key: (each.dtype, each.shape, each.stride()) for key, each in state.items()}
            for state in (together.state[param], optimizer.state[twin])
        ]
        assert forms[0] == forms[1]
        assert together.state[param].get("step") == optimizer.state[twin].get("step")
