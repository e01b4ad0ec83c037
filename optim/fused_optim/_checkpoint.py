"""Saving and loading. A checkpoint is checked and converted before any of it is installed."""

import copy
from typing import Any, Self

import torch

from fused_optim import (
    _arrays,
    _dtypes,
    _format1,
    _kinds,
    _offload,
    _one_dtype,
    _options,
    _packing,
    _state,
)
from fused_optim._native import _C
from fused_optim._rule import Group, Rule
from fused_optim._state import State

# Torch's loader would cast each entry to its parameter's dtype, but passes on unseen whatever is
# not under a parameter's id. All that we have restored goes through it under this key.
_RESTORED = object()
# Among torch's hooks, whose ids count up from 0. Registering one takes microseconds.
_OUR_HOOK = -1

# A state's keys, each with its dtype and whether it is a counter.
_Form = list[tuple[str, torch.dtype, bool]]


# The types of a group's entries that cannot change.
_IMMUTABLE = frozenset({bool, int, float, str, type(None), torch.dtype})


class _OwnGroups(list[Group]):
    """Deep copies already. Torch's loader would spend a third of a small load on its own."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class WithCheckpoints(_state.WithState, _options.WithOptions):
    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint that torch's class can continue from, whatever options are in use.

        It leaves out what torch has no place for: averages, an open accumulation window, and the
        extra bits of master weights.
        """
        return _for_torch(self._rule, self.param_groups, self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        self._wait_for_state()
        hooks = self._optimizer_state_dict_post_hooks
        hooks[_OUR_HOOK] = _finish_saved
        hooks.move_to_end(_OUR_HOOK, last=False)  # before the user's own
        try:
            return super().state_dict()
        finally:
            hooks.pop(_OUR_HOOK, None)

    def __getstate__(self) -> dict[str, Any]:
        self._wait_for_state()
        return super().__getstate__()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but state keeps its precision. Of our own options, those that the
        constructor named keep their values, and so do those that the checkpoint lacks."""
        optimizer = self._unwrapped()
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return WithCheckpoints.load_state_dict(optimizer, state_dict)
        hooks = optimizer._optimizer_load_state_dict_pre_hooks
        hooks[_OUR_HOOK] = _prepared  # after the user's own
        try:
            super(WithCheckpoints, optimizer).load_state_dict(state_dict)
        finally:
            hooks.pop(_OUR_HOOK, None)
        optimizer._check_ranks([])

    def _convert_saved(self, checkpoint: dict[str, Any]) -> None:
        """May bring a whole checkpoint into another library's layout."""

    def _convert_loaded(self, checkpoint: dict[str, Any]) -> None:
        """The reverse, on a shallow copy."""

    def _adapt_saved(self, group: Group, saved: Group) -> None:
        """May change the copy of one of this class's groups that a checkpoint is to have."""

    def _adapt_loaded(self, group: Group, saved: Group, states: dict[Any, State]) -> None:
        """May bring a copy of a saved group into our form, and replace its entries in `states`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        states = state["state"]
        restored = states.pop(_RESTORED, ())
        # A mere look at `optimizer.state` leaves an empty entry, which torch's Adagrad trips on.
        for param in [key for key, each in states.items() if isinstance(each, dict) and not each]:
            del states[param]
        for param, entries in restored:
            if (others := states.setdefault(param, entries)) is not entries:
                others.update(entries)
        super().__setstate__(state)


def _finish_saved(optimizer: Any, checkpoint: dict[str, Any]) -> None:
    """Much of this is what torch's distributed checkpoints demand."""
    states, groups = checkpoint["state"], optimizer.param_groups
    for group, saved in zip(groups, checkpoint["param_groups"], strict=True):
        member = optimizer._member_of(group)
        member._adapt_saved(group, saved)
        if chosen := group.get("state_dtype"):  # they cannot gather a dtype
            saved["state_dtype"] = str(chosen).removeprefix("torch.")
        # If any parameter has state, they look for an entry for each.
        if states and not _state.keeps_state(member._rule, group):
            for param, saved_id in zip(group["params"], saved["params"], strict=True):
                if param.requires_grad:
                    states.setdefault(saved_id, {})
    _one_dtype.widen(groups, checkpoint)
    keys = _state.keys_in(states)
    optimizer._convert_saved(checkpoint)
    states = checkpoint["state"]
    for group, saved in zip(groups, checkpoint["param_groups"], strict=True):
        rule = optimizer._member_of(group)._rule
        # State keeps its dtype when the group's changes.
        has_codes = saved.get("state_dtype") == "int8" or not keys.isdisjoint(rule.scales)
        if not (has_codes or group.get("offload")):
            continue
        for param, saved_id in zip(group["params"], saved["params"], strict=True):
            if isinstance(state := states.get(saved_id), dict):
                if _offload.applies(group, param):
                    state = optimizer._loans.lend(state)
                states[saved_id] = _packing.packed(rule, state)


def has_same_sizes(groups: list[Group], saved_groups: list[Group]) -> bool:
    return [len(each["params"]) for each in groups] == [
        len(each["params"]) for each in saved_groups
    ]


def _prepared(optimizer: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checked copy of `checkpoint`."""
    optimizer._convert_loaded(checkpoint)
    groups = optimizer.param_groups
    if not has_same_sizes(groups, checkpoint["param_groups"]):
        return checkpoint  # for torch's loader to refuse
    states, saved_groups = dict(checkpoint["state"]), []
    for group, saved in zip(groups, map(dict, checkpoint["param_groups"]), strict=True):
        optimizer._member_of(group)._adapt_loaded(group, saved, states)
        saved_groups.append(optimizer._loaded_group(group, saved))
    _options.check_groups(saved_groups)
    for group in saved_groups:
        group.update(_options.options_in(group))  # with a dtype for its name

    loader = _Loader(optimizer, _format1.migrated(states))
    for group, saved_group in zip(groups, saved_groups, strict=True):
        loader.read_group(saved_group, group["params"])
    return {**checkpoint, "state": loader.finish(), "param_groups": _copied(saved_groups)}


def _copied(groups: list[Group]) -> _OwnGroups:
    """Makes shallow copies deep. Torch's loader replaces their "params"."""
    memo: dict[int, Any] = {}
    for group in groups:
        for key, value in group.items():
            if type(value) in _IMMUTABLE or key == "params":
                continue
            if type(value) is not tuple or not _IMMUTABLE.issuperset(map(type, value)):
                group[key] = copy.deepcopy(value, memo)
    return _OwnGroups(groups)


class _Loader:
    """Brings saved state into the form that the kernels take.

    Nearly all state has that form already, which is much quicker to confirm than to bring about.
    """

    def __init__(self, optimizer: WithCheckpoints, saved_states: dict[Any, Any]) -> None:
        self._optimizer = optimizer
        self._saved_states = saved_states
        self._left_to_torch = dict(saved_states)
        self._restored: list[tuple[torch.Tensor, State]] = []
        # Counters that a GPU needs, by source, destination and dtype.
        self._batches: dict[
            tuple[torch.device, torch.device, torch.dtype], list[tuple[State, str]]
        ] = {}

    def read_group(self, group: Group, params: list[torch.Tensor]) -> None:
        forms: dict[object, _Form | None] = {}
        for param, saved_id in zip(params, group["params"], strict=True):
            if not (saved := self._saved_states.get(saved_id)):
                continue
            if (kind := (type(param), param.device, param.dtype, *saved)) not in forms:
                forms[kind] = self._usual_form(group, param, saved)
            if (form := forms[kind]) and (state := _C.with_form(param, saved, form)):
                self._left_to_torch.pop(saved_id, None)
                if not param.is_cpu:
                    self._fetch_counters(param, state, form)
            elif _state.has_kernels(group, param):
                state, self._left_to_torch[saved_id] = self._converted(group, param, saved)
            else:
                self._refuse_codes(group, param, saved)
                continue
            self._restored.append((param, state))

    def finish(self) -> dict[Any, Any]:
        """The `state` to hand to torch's loader."""
        for (_, device, _), places in self._batches.items():
            copies = _state.copy_counters([state[key] for state, key in places], device)
            for (state, key), counter in zip(places, copies, strict=True):
                state[key] = counter
        return {**self._left_to_torch, _RESTORED: self._restored}

    def _usual_form(self, group: Group, param: torch.Tensor, saved: State) -> _Form | None:
        """How we would make these keys, if they are a whole state of arrays shaped like `param`."""
        member = self._optimizer._member_of(group)
        rule, form = member._rule, []
        if (
            type(param) not in _state.PLAIN_TYPES
            or not _state.has_kernels(group, param)
            or _offload.applies(group, param)
            or _state.goes_by_shape(rule, group)
            or not saved.keys() >= rule.required(param.dim())
            or ("master_weight" in saved and not group.get("master_weights"))
        ):
            return None
        for key in saved:
            if key in rule.counters:
                form.append((key, _dtypes.of_counter(rule.states[key], group, param), True))
            elif key in rule.arrays:
                dtype = member._array_dtype(key, group, param)
                if not _dtypes.fits(rule.states[key], param, dtype):
                    return None
                form.append((key, dtype, False))
            else:
                return None
        return form

    def _fetch_counters(self, param: torch.Tensor, state: State, form: _Form) -> None:
        for key, dtype, is_counter in form:
            if is_counter:
                batch = (state[key].device, param.device, dtype)
                self._batches.setdefault(batch, []).append((state, key))

    def _refusal(self, param: torch.Tensor, problem: str) -> ValueError:
        name = _state.name_among(self._optimizer.param_groups, param)
        return ValueError(f"fused_optim: cannot load {name}: {problem}. Nothing was changed.")

    def _refuse_codes(self, group: Group, param: torch.Tensor, saved: State) -> None:
        for key in saved.keys() & self._optimizer._member_of(group)._rule.arrays:
            value = saved[key]
            if _packing.is_placeholder(value) or getattr(value, "dtype", None) == torch.int8:
                raise self._refusal(
                    param,
                    f"state '{key}' is int8, but torch's own code steps this parameter. Save "
                    "torch_state_dict(), which has the values as float32",
                )

    def _converted(self, group: Group, param: torch.Tensor, saved: State) -> tuple[State, State]:
        """The entries that the rule knows, and the others."""
        member = self._optimizer._member_of(group)
        saved = _packing.unpacked(member._rule, saved)
        if "master_weight" in saved:
            saved = _with_usable_master(group, param, saved)
        if problem := _state.find_problem(member._rule, param, saved):
            raise self._refusal(param, problem)
        state: State = {}
        unknown: State = {}
        for key, value in saved.items():
            if key in member._rule.scales:
                continue  # they come with their codes
            if value is None or not (traits := member._rule.states.get(key)):
                unknown[key] = value
            elif traits.is_array:
                array = member._array(key, group, param)
                if key == "master_weight" or not _one_dtype.is_needed_by(param):
                    dtype = _dtypes.of_loaded_array(key, group, value.dtype, array.dtype)
                    array = array._replace(dtype=dtype)
                state |= array.restored(saved)
            else:
                state[key] = _state.new_counter(traits, group, param, value)
        if unknown and (problem := _kinds.find_other_kind(member, group, param.dim(), saved)):
            raise self._refusal(param, problem)
        return state, unknown


def _with_usable_master(group: Group, param: torch.Tensor, saved: State) -> State:
    saved = _one_dtype.with_narrow_master(param, saved)
    dtype = getattr(saved["master_weight"], "dtype", None)
    if not group.get("master_weights") or _dtypes.is_other_half(param, dtype):
        return {key: value for key, value in saved.items() if key != "master_weight"}
    return saved


def _for_torch(rule: Rule, groups: list[Group], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy without the shared options and their state, and with int8 state as fp32."""
    state = dict(checkpoint["state"])
    for group, saved_group in zip(groups, checkpoint["param_groups"], strict=True):
        for param, saved_id in zip(group["params"], saved_group["params"], strict=True):
            saved = _packing.unpacked(rule, _state.without_stages(rule, state.pop(saved_id, {})))
            entries = {
                key: _arrays.values_of(rule.states[key], param, saved)
                if key in rule.arrays and getattr(value, "dtype", None) == torch.int8
                else value
                for key, value in saved.items()
                if key not in rule.scales
            }
            if isinstance(step := entries.get("step"), torch.Tensor):
                entries["step"] = step.to(
                    torch.promote_types(torch.get_default_dtype(), torch.float32)
                )
            if (
                any(getattr(value, "ndim", 0) for value in entries.values())
                or float(entries.get("step", 0)) > 0
            ):
                state[saved_id] = entries
    saved_groups = [
        {
            key: value
            for key, value in group.items()
            if key not in {*_options.NAMES, _options.MEMBER}
        }
        for group in checkpoint["param_groups"]
    ]
    return {**checkpoint, "state": state, "param_groups": saved_groups}
