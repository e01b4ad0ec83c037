"""Options, groups and checkpoints that change while training goes on, and Ctrl-C."""

import copy
import itertools
import sys

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch.nn import Parameter
from torch.testing import assert_close

import fused_optim
from cases import CASES, Case, every_optimizer
from composed import ALL
from copies import COPIES, through_a_file
from helpers import (
    assert_identical,
    clones,
    make_params,
    params_of,
    seeded,
    set_grads,
    snapshot,
    train,
    twins,
)

VALUES = {
    "max_grad_norm": [None, 0.5, 3.0],
    "max_grad_value": [None, 0.4],
    "skip_nonfinite": [False, True],
    "accumulation_steps": [None, 1, 2, 4],
    "ema_decay": [None, 0.5, 0.9],
}
options = st.sampled_from([(name, value) for name in VALUES for value in VALUES[name]])
choices = st.integers(0, 100)


class Changeable:
    """The stages around one of torch's optimizers, with options that may change at any call."""

    def __init__(self, inner, stages):
        self.inner, self.stages = inner, stages
        self.calls, self.sums, self.updates, self.averages = 0, {}, 0, {}

    @torch.no_grad()
    def step(self):
        params, stages = params_of(self.inner), self.stages
        for param in params:
            if param.grad is not None:
                self.sums[param] = self.sums.get(param, 0) + param.grad
            if stages.get("ema_decay"):
                self.averages.setdefault(param, param.clone())
        self.calls += 1
        if self.calls < (stages.get("accumulation_steps") or 1):
            return
        for param in params:
            param.grad = self.sums.pop(param) / self.calls if param in self.sums else None
        self.calls = 0
        if any(param.grad is not None and param.grad.isnan().any() for param in params):
            return
        if stages.get("max_grad_norm"):
            torch.nn.utils.clip_grad_norm_(params, stages["max_grad_norm"])
        if stages.get("max_grad_value"):
            torch.nn.utils.clip_grad_value_(params, stages["max_grad_value"], foreach=False)
        self.inner.step()
        if stages.get("ema_decay"):
            self.updates += 1
            for param, average in self.averages.items():
                average.lerp_(param, 1 if self.updates == 1 else 1 - stages["ema_decay"])


def test_any_changes_in_mid_run_match_torch():
    class Training(RuleBasedStateMachine):
        @initialize(
            case=st.sampled_from([case for case in CASES if case.has_namesake]),
            stages=st.lists(options, max_size=4).map(dict),
        )
        def start(self, case, stages):
            torch.manual_seed(0)
            params = make_params(dtype=torch.float64, shapes=[(3, 2), (5,)])
            self.case, self.ours = case, case.ours(params, **stages)
            self.oracle = Changeable(case.oracle(twins(params)), stages)

        @rule(calls=st.integers(1, 3), skip=st.sets(st.integers(1, 3)), spoil=choices)
        def step(self, calls, skip, spoil):
            pair = params_of(self.ours), params_of(self.oracle.inner)
            skip |= {index for index, param in enumerate(pair[0]) if not param.requires_grad}
            for _ in range(calls):
                set_grads(*pair, skip=skip)
                stages = self.oracle.stages
                closes = self.oracle.calls + 1 >= (stages.get("accumulation_steps") or 1)
                if spoil > 80 and closes and stages.get("skip_nonfinite"):
                    for params in pair:
                        params[0].grad[0, 0] = torch.nan
                self.ours.step()
                self.oracle.step()

        @rule(frozen=st.booleans())
        def add_group(self, frozen):
            params = make_params(dtype=torch.float64, shapes=[(2, 2)])
            params[0].requires_grad_(not frozen)
            self.ours.add_param_group({"params": params, "maximize": True})
            self.oracle.inner.add_param_group({"params": twins(params), "maximize": True})

        @rule(option=options)
        def change_option(self, option):
            for group in (*self.ours.param_groups, self.oracle.stages):
                group.update([option])

        @rule(choice=choices)
        def freeze_or_thaw(self, choice):
            params = params_of(self.ours)[1:]
            param = params[choice % len(params)]
            param.requires_grad_(not param.requires_grad)

        @rule(how=st.sampled_from(["deepcopy", "pickle"]))
        def copy(self, how):
            self.ours = COPIES[how](self.case, self.ours)

        @rule(named=st.lists(options, max_size=2).map(dict))
        def save_and_load(self, named):
            checkpoint = through_a_file(self.ours)
            groups = [{"params": group["params"]} for group in self.ours.param_groups]
            self.ours = self.case.ours(groups, **named)
            self.ours.load_state_dict(checkpoint)
            self.oracle.stages.update(named)

        @invariant()
        def agree(self):
            for param, twin in zip(params_of(self.ours), params_of(self.oracle.inner), strict=True):
                assert_close(param, twin, rtol=1e-6, atol=1e-6)  # some scalars are fp32 in torch
                if twin in self.oracle.averages:
                    average = self.ours.state[param]["ema"]
                    assert_close(average, self.oracle.averages[twin], rtol=1e-6, atol=1e-6)

    run_state_machine_as_test(
        Training, settings=settings(seeded, max_examples=60, stateful_step_count=30)
    )


@every_optimizer
def test_keys_that_another_optimizer_left_in_the_groups(case):
    params = make_params(dtype=torch.float64)
    groups = [{"params": params, "lr": 0.01, "weight_decay": 0.1}]
    used = copy.deepcopy(groups)
    fused_optim.AdamW(used)
    left = {key: value for key, value in used[0].items() if key not in groups[0]}
    plain = case.ours(groups)
    extra = {key: value for key, value in left.items() if key not in plain.defaults}
    ours = case.ours([groups[0] | extra | {"params": clones(params)}])
    train(ours, plain, steps=3)
    assert_identical(snapshot(ours), snapshot(plain))


def test_muon_ignores_a_maximize_that_was_left_in_its_group():
    params = make_params(shapes=[(4, 4)])
    pair = (
        fused_optim.Muon(params),
        fused_optim.Muon([{"params": clones(params), "maximize": True}]),
    )
    train(*pair)
    assert_identical(*map(snapshot, pair))


def call(optimizer, *grads):
    for grad in grads:
        for param in params_of(optimizer):
            param.grad = torch.full_like(param, grad)
        optimizer.step()
    return [param.item() for param in params_of(optimizer)]


def zero():
    return Parameter(torch.zeros(()))


def test_turning_accumulation_off_closes_the_window_and_frees_its_sums():
    optimizer = fused_optim.SGD([zero()], lr=1, accumulation_steps=4)
    assert call(optimizer, 100, 200) == [0]
    optimizer.param_groups[0]["accumulation_steps"] = 1
    assert call(optimizer, 0) == [-100]
    assert call(optimizer, 1) == [-101]
    assert not any(optimizer.state.values())
    optimizer.param_groups[0]["accumulation_steps"] = 4
    assert call(optimizer, 1, 1, 1, 1) == [-102]


def test_one_window_after_a_parameter_is_replaced_and_a_group_added():
    optimizer = fused_optim.SGD([zero(), zero()], lr=1, accumulation_steps=4)
    call(optimizer, 4)
    old, optimizer.param_groups[0]["params"][0] = params_of(optimizer)[0], zero()
    call(optimizer, 4)
    optimizer.add_param_group({"params": [zero(), old]})
    assert call(optimizer, 4) == [0, 0, 0, 0]
    assert call(optimizer, 4) == [-3, -4, -2, -2]


def test_frozen_average_rejoins_the_window_after_a_pause():
    params = [zero(), zero().requires_grad_(False)]
    optimizer = fused_optim.SGD(params, accumulation_steps=3, ema_decay=0.5)
    for decay in (0.5, None, 0.5):
        optimizer.param_groups[0]["ema_decay"] = decay
        train(optimizer, skip=(1,))
    assert [optimizer.state[param]["ema_step"] for param in params] == [1, 1]


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_group_added_after_an_option_is_turned_off(name):
    optimizer = Case(name).ours([zero()], max_grad_norm=1.0)
    optimizer.param_groups[0]["max_grad_norm"] = None
    optimizer.add_param_group({"params": [zero()]})
    train(optimizer)
    assert optimizer.grad_norm is None


def test_named_options_win_and_the_checkpoint_gives_the_rest():
    params = make_params(shapes=[(3, 104)])
    saved = fused_optim.Adam(
        params, accumulation_steps=8, state_dtype=torch.float32, max_grad_norm=2.0
    )
    train(saved, steps=8)
    optimizer = fused_optim.Adam(clones(params), lr=5, accumulation_steps=1, state_dtype=torch.int8)
    optimizer = copy.deepcopy(optimizer)
    optimizer.load_state_dict(through_a_file(saved))
    train(optimizer)
    ((group,), (state,)) = optimizer.param_groups, optimizer.state.values()
    assert (group["lr"], group["max_grad_norm"]) == (1e-3, 2.0)
    assert (state["step"], state["exp_avg"].dtype) == (2, torch.int8)


def test_options_that_are_named_as_off_stay_off():
    params = make_params(dtype=torch.bfloat16)
    train(saved := fused_optim.Adam(params, master_weights=True, **ALL), steps=3)
    optimizer = fused_optim.Adam(params, master_weights=False, ema_decay=None)
    optimizer.load_state_dict(through_a_file(saved))
    assert optimizer.param_groups[0].keys().isdisjoint({"master_weights", "ema_decay"})
    assert_identical(optimizer.master_weight(params[0]), params[0].detach().float())
    train(optimizer)


def interrupted_at(instruction, function):
    """Raises KeyboardInterrupt where Python could, and says whether `function` got that far."""
    counter = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == instruction:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    with torch.enable_grad(), torch.inference_mode(False):  # in case their exits are cut short
        sys.settrace(trace)
        try:
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
    return False


@pytest.mark.parametrize("steps_before", [0, 1])
def test_ctrl_c_leaves_all_of_a_step_or_none(steps_before):
    def prepared():
        torch.manual_seed(0)
        optimizer = fused_optim.Adam(make_params(shapes=[(2,), (3,)]))
        train(optimizer, steps=steps_before, skip=(1,))
        set_grads(params_of(optimizer))
        return optimizer

    def outcome(optimizer):
        return str([params_of(optimizer), optimizer.state_dict()])

    (whole := prepared()).step()
    seen = set()
    for instruction in itertools.count(step=7):
        optimizer = prepared()
        was_interrupted = interrupted_at(instruction, optimizer.step)
        seen.add(outcome(optimizer))
        if not was_interrupted:
            break
    assert seen == {outcome(prepared()), outcome(whole)}
