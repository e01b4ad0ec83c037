"""The form of optimizer state: which shape and device each entry has, and what it starts as."""

from typing import Any, ClassVar, NamedTuple

import torch

from fused_optim import _arrays, _dtypes, _offload, _packing
from fused_optim._base import OptimizerBase
from fused_optim._descriptors import StateTraits
from fused_optim._dtensors import is_dtensor as is_dtensor
from fused_optim._dtensors import local as local
from fused_optim._native import _C
from fused_optim._rule import Group, Rule, parameter_name

State = dict[str, Any]
# Parameters, each with its group and the keys that its state lacks.
Missing = list[tuple[Group, torch.Tensor, list[str]]]

PLAIN_TYPES = (torch.nn.Parameter, torch.Tensor)
WINDOW_KEYS = frozenset({"accumulated_grad", "accumulated_grad_count", "accumulated_calls"})
_SHARED_KEYS = frozenset({*WINDOW_KEYS, "ema_step"})


class Batch(NamedTuple):
    """What the parameters that get state in one call have in common."""

    # The optimizer-wide counts.
    shared: State
    # A new state for each kind of parameter, which others of that kind imitate; or None.
    models: dict[object, State | None]


def name_among(groups: list[Group], param: torch.Tensor) -> str:
    return next(
        parameter_name(group, group_index, index)
        for group_index, group in enumerate(groups)
        for index, other in enumerate(group["params"])
        if other is param
    )


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """False for a subclass that dispatches for itself, other than a DTensor."""
    return (
        type(tensor) in PLAIN_TYPES
        or type(local(tensor)).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def asks_for_state(group: Group) -> bool:
    """Whether this looks like the step that torch.distributed.checkpoint runs only to get state.

    A warm-up also starts at an lr of 0, and one rank's real gradients may all be zero. But a
    training loop has autograd on.
    """
    if torch.is_grad_enabled() or group["lr"] != 0:
        return False
    grads = [param.grad for param in group["params"] if param.grad is not None]
    return not any(grad.is_sparse or grad.is_meta or local(grad).any() for grad in grads)


def shared_counts(groups: list[Group], states: dict[torch.Tensor, Any]) -> State:
    """The optimizer-wide counts, of which each parameter holds a copy, for one that joins late.

    Only a parameter that is still in a group, and has the array that goes with a count, is sure to
    have kept that count.
    """

    def find(key: str, *arrays: str) -> Any:
        for array in arrays:
            for group in groups:
                for param in group["params"]:
                    if array in (state := states.get(param, ())) and key in state:
                        return state[key]
        return 0

    return {
        "accumulated_calls": find("accumulated_calls", "accumulated_grad", "ema"),
        "ema_step": find("ema_step", "ema"),
    }


def has_kernels(group: Group, param: torch.Tensor) -> bool:
    """False for a parameter that torch's own code steps, and whose state keeps torch's form."""
    return (
        _is_ordinary(param)
        and not _C.why_no_kernels(param.device)
        and not group.get("differentiable")
    )


def new_counter(traits: StateTraits, group: Group, param: torch.Tensor, value: Any) -> torch.Tensor:
    """Always a tensor of its own, on the parameter's device."""
    dtype = _dtypes.of_counter(traits, group, param, getattr(value, "dtype", None))
    if isinstance(value, torch.Tensor):
        plain: torch.Tensor = local(value)
        return plain.detach().reshape(()).to(param.device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=param.device)


def copy_counters(counters: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """In one transfer and a few launches. Each copy has its own storage, as safetensors demands."""
    return list(torch._foreach_mul(torch.stack(counters).to(device).unbind(), 1))


def without_stages(rule: Rule, state: State) -> State:
    return {
        key: value
        for key, value in state.items()
        if key not in rule.states or not rule.states[key].of_stage
    }


def keys_in(states: dict[Any, Any]) -> set[str]:
    """All that any parameter's state has. A user's own entries need not be dicts."""
    return set().union(*filter(dict.__instancecheck__, states.values()))


def keeps_state(rule: Rule, group: Group) -> bool:
    """Whether the rule itself has any under this group's options."""
    return any(
        not traits.only_with or group.get(traits.only_with)
        for traits in rule.states.values()
        if not traits.of_stage
    )


def goes_by_shape(rule: Rule, group: Group) -> bool:
    """Whether the form of a parameter's state depends on more than its dtype and device."""
    return rule.is_factored or _dtypes.chosen_by(group) == torch.int8


def _imitation(model: State, param: torch.Tensor, counters: frozenset[str]) -> State:
    return {
        key: value.clone() if key in counters else torch.zeros_like(param, dtype=value.dtype)
        for key, value in model.items()
    }


def find_problem(rule: Rule, param: torch.Tensor, state: State) -> str | None:
    """Why `state` cannot be this parameter's, if it cannot."""
    for key, value in state.items():
        if value is None:
            continue
        if isinstance(value, torch.Tensor) and value.is_meta:
            return f"state '{key}' has no data: it is on the meta device"
        if key in rule.arrays and isinstance(value, torch.Tensor) and not _is_ordinary(value):
            return (
                f"state '{key}' is a {type(local(value)).__name__}, another library's storage "
                "format. Replace it with a plain tensor first, as by its dequantize()"
            )
        if _packing.is_placeholder(value):
            return (
                f"state '{key}' was saved as int8, and its codes were not read. Resume with "
                'state_dtype="int8" and shards that keep blocks of 8 whole, or save '
                "torch_state_dict(), which has the values as float32"
            )
        if key in rule.counters:
            is_number = (
                value.numel() == 1 and not value.is_complex()
                if isinstance(value, torch.Tensor)
                else isinstance(value, int | float)
            )
            if not is_number:
                return f"state '{key}' must be a single number, but is {value!r}"
        elif key in rule.arrays:
            if not isinstance(value, torch.Tensor):
                return f"state '{key}' must be a tensor, but is a {type(value).__name__}"
            if not _dtypes.fits(traits := rule.states[key], param, value.dtype):
                return (
                    f"state '{key}' has dtype {value.dtype}, "
                    f"which does not go with the parameter's {param.dtype}"
                )
            shape = _arrays.shape_of(traits, param)
            # Under matrices="flattened" a row spans all dimensions but the first.
            by_first = traits.mean_over == -1 and value.shape == (*shape[:1], *[1] * len(shape[1:]))
            if value.dtype == torch.int8:
                if problem := _arrays.find_int8_problem(key, param, state):
                    return problem
            elif list(value.shape) != shape and not (by_first and rule.has_products):
                return (
                    f"state '{key}' has shape {list(value.shape)}, but the parameter needs {shape}"
                )
    present = {key for key, value in without_stages(rule, state).items() if value is not None}
    # Counters alone are what a frozen parameter with a moving average has.
    untrained = present <= rule.counters and float(state.get("step") or 0) == 0
    if (lacking := rule.required(param.dim()) - present) and not untrained:
        return f"its state lacks {sorted(lacking)}; is it from another kind of optimizer?"
    return None


class WithState(OptimizerBase):
    """Makes the state that a rule needs. Its header says what that starts as, and how wide."""

    _rule: ClassVar[Rule]
    _takes_complex: ClassVar[bool] = True
    # Whether the rule's state is fp32 unless `state_dtype` says otherwise.
    _has_wide_state: ClassVar[bool] = False
    # Torch's classes count the step that only makes state, and so do ours, to give their results.
    # Not those whose first update is special: it would be lost.
    _counts_empty_step: ClassVar[bool] = False

    def _drop_unused_state(self) -> None:
        """Drops what the constructor made. Distributed checkpointing takes any state that it finds
        for all that there will be."""

    def _count_empty_step(self, group: Group, state: State) -> None:
        if self._counts_empty_step and without_stages(self._rule, state).keys() > {"step"}:
            state["step"] += 1

    def _initial_value(self, key: str, group: Group, state: State) -> Any:
        """What a new entry holds. `state` is what the parameter has already."""
        traits = self._rule.states[key]
        start = group.get(traits.start_key, traits.start) if traits.start_key else traits.start
        return start if traits.is_array else float(start)

    def _array_dtype(self, key: str, group: Group, param: torch.Tensor) -> torch.dtype:
        """What a state array is stored in, when it is made and when it is loaded."""
        traits = self._rule.states[key]
        if self._has_wide_state and not traits.of_stage and not group.get("state_dtype"):
            return _dtypes.wide(param)
        dtype = _dtypes.of_array(traits, group, param)
        cuts_blocks = dtype == torch.int8 and not _arrays.has_whole_blocks(param)
        return torch.bfloat16 if cuts_blocks else dtype

    def _array(self, key: str, group: Group, param: torch.Tensor) -> _arrays.Array:
        dtype = self._array_dtype(key, group, param)
        shape = _arrays.shape_of(traits := self._rule.states[key], param)
        return _arrays.Array(traits, param, shape, dtype, _offload.applies(group, param))

    def _completed_states(self, missing: Missing) -> dict[torch.Tensor, State]:
        joins_stage = any(not _SHARED_KEYS.isdisjoint(keys) for _, _, keys in missing)
        batch = Batch(shared_counts(self.param_groups, self.state) if joins_stage else {}, {})
        with torch.inference_mode(False), torch.no_grad():
            completed = {}
            for group, param, keys in missing:
                member = self._member_of(group)
                if self.state and (old := self.state.get(param)):
                    self._check_written(member._rule, param, old)
                completed[param] = member._completed(group, param, keys, batch)
            return completed

    def _check_written(self, rule: Rule, param: torch.Tensor, state: State) -> None:
        """ZeroRedundancyOptimizer puts a checkpoint's entries straight into the state."""
        entries = _packing.unpacked(rule, state)
        if problem := find_problem(rule, param, entries):
            name = name_among(self.param_groups, param)
            raise RuntimeError(f"fused_optim: {name}: {problem}. Nothing was changed.")
        state.update(entries)
        for key in state.keys() - entries.keys():
            del state[key]

    def _completed(self, group: Group, param: torch.Tensor, keys: list[str], batch: Batch) -> State:
        """A copy of a parameter's state in which `keys` are usable."""
        old = self.state.get(param, {})
        if old or type(param) not in PLAIN_TYPES:
            return self._made(group, param, keys, batch.shared, old)
        if model := batch.models.get(kind := (id(group), param.dtype, param.device, *keys)):
            return _imitation(model, param, self._rule.counters)
        state = self._made(group, param, keys, batch.shared, old)
        if kind not in batch.models:
            batch.models[kind] = self._model_from(group, param, state)
        return state

    def _model_from(self, group: Group, param: torch.Tensor, state: State) -> State | None:
        """A copy of a new state, if its arrays are plain zeros. A subclass may yet change it."""
        rule = self._rule
        if goes_by_shape(rule, group) or _offload.applies(group, param):
            return None
        for key in state.keys() & rule.arrays:
            if rule.states[key].starts_as_param or self._initial_value(key, group, {}):
                return None
        return {key: each.clone() if key in rule.counters else each for key, each in state.items()}

    def _made(
        self, group: Group, param: torch.Tensor, keys: list[str], shared: State, old: State
    ) -> State:
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "fused_optim: run one step before capturing a CUDA graph, "
                "or every replay would reset the state"
            )
        if param.is_complex() and not self._takes_complex:
            raise RuntimeError(f"{type(self).__name__} does not support complex parameters")
        if "accumulated_grad" in keys and "accumulated_calls" in old:  # it may have missed calls
            old = {key: value for key, value in old.items() if key != "accumulated_calls"}
            keys = [*keys, "accumulated_calls"]
        state = dict(old)
        keys = [self._rule.scales.get(key, key) for key in keys]
        # Torch's loader expects the rule's counters in any state that is not empty.
        for key in dict.fromkeys(
            [*(key for key in self._rule.required_counters if key not in old), *keys]
        ):
            if (value := old.get(key)) is None:
                value = shared[key] if key in shared else self._initial_value(key, group, old)
            if not (traits := self._rule.states[key]).is_array:
                state[key] = new_counter(traits, group, param, value)
            elif old.get(key) is None:
                state |= self._array(key, group, param).new(float(value))
            else:  # it is in the wrong memory, or in storage format 1
                array = self._array(key, group, param)
                kept = array.dtype if value.dtype == torch.int8 else value.dtype
                state |= array._replace(dtype=kept).restored(old)
        return state
