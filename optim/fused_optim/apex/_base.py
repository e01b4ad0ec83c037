"""What apex's optimizers share: modes as attributes, `set_grad_none`, and a count in each group."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._checkpoint import has_same_sizes
from fused_optim._engine import Commit, FusedOptimizer
from fused_optim._options import Stages, check_range
from fused_optim._rule import COUNTED, Group, Rule, Source
from fused_optim._state import State

# One group of a checkpoint: its options, and each parameter that has state, with that state.
States = list[tuple[Tensor, State]]
# Options in others' checkpoints that apex's classes lack, and that it would be wrong to drop.
_UNSUPPORTED = ("amsgrad", "lr_decay", "accumulation_steps")


class Extras(TypedDict, total=False):
    """Options beyond apex's own, which the main classes have too."""

    state_dtype: torch.dtype | str | None
    stochastic_rounding: bool
    norm_group: Any


class ExtrasWithMasters(Extras, total=False):
    """For the classes in which apex has no `master_weights`."""

    master_weights: bool


class ApexOptimizer(FusedOptimizer):
    """A subclass makes its rule from its `_modes`, and may convert checkpoints group by group."""

    # Attributes that choose a form of the rule. As in apex, they are in no group or checkpoint.
    _modes: ClassVar[tuple[str, ...]] = ()
    _read_modes: ClassVar[Callable[[Any], Any]]
    # Other attributes that a copy or a pickle must keep.
    _attributes: ClassVar[tuple[str, ...]] = ()
    _make_rule: ClassVar[Callable[..., Rule]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._read_modes = operator.attrgetter("_make_rule", *cls._modes)

    def __init__(
        self, params: ParamsT, defaults: Group, set_grad_none: bool, extras: Mapping[str, Any]
    ) -> None:
        if stages := extras.keys() & Stages.__optional_keys__ - Extras.__optional_keys__:
            raise TypeError(
                f"{type(self).__name__} has no {min(stages)}. Use one of fused_optim's main classes"
            )
        ranged = ("lr", "eps", "weight_decay", "momentum")
        check_range(0, inf, **{key: defaults[key] for key in ranged if key in defaults})
        if "betas" in defaults:
            check_range(0, 1, beta1=defaults["betas"][0], beta2=defaults["betas"][1])
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)
        # As in apex, no checkpoint overrules the constructor's `max_grad_norm`.
        self._set_options(
            {key: defaults[key] for key in {"max_grad_norm"} & {*defaults}} | {**extras}
        )

    @property
    def _rule(self) -> Rule:  # type: ignore[override]
        return _cached_rule(*type(self)._read_modes(self))

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """The flag that a subclass passes to `multi_tensor_applier`, as fairseq's does."""
        return torch.zeros(1, dtype=torch.int32, device=device_of(*self.param_groups))

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Follows `set_grad_none`, unless `set_to_none` is given."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        names = ("set_grad_none", *self._modes, *self._attributes)
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    # Saving and loading

    def _to_apex(self, saved: Group, states: States) -> None:
        """Edits copies of a group and its states into apex's layout."""

    def _from_apex(self, group: Group, saved: Group, states: States) -> None:
        """Edits copies of a saved group and its states, apex's or torch's, to suit `group`."""
        for key in _UNSUPPORTED:
            if saved.get(key):
                raise load_error(f"it was saved with {key}, which {type(self).__name__} lacks")
        for argument, theirs, ours in self._take_modes(saved):
            if bool(theirs) != bool(ours):
                raise load_error(
                    f"its run followed the formula of {argument}={bool(theirs)}. "
                    f"Make {type(self).__name__} with that to continue it"
                )
        saved.update(
            {key: group[key] for key in self.defaults.keys() & group.keys() - saved.keys()}
        )

    def _take_modes(self, saved: Group) -> Iterator[tuple[str, object, object]]:
        """Removes what another class's saved group says of the modes. For each that has an effect,
        yields the constructor's argument, the saved value and ours."""
        raise NotImplementedError

    def _editable(self, checkpoint: dict[str, Any]) -> Iterator[tuple[Group, Group, States]]:
        """Puts copies of its dicts into `checkpoint`, and yields them beside each live group."""
        states = checkpoint["state"] = dict(checkpoint["state"])
        groups = checkpoint["param_groups"] = [dict(saved) for saved in checkpoint["param_groups"]]
        if not has_same_sizes(self.param_groups, groups):
            return  # for torch's loader to refuse
        for group, saved in zip(self.param_groups, groups, strict=True):
            states.update({key: _entries(states[key]) for key in saved["params"] if key in states})
            pairs = zip(group["params"], saved["params"], strict=True)
            yield group, saved, [(param, states[key]) for param, key in pairs if states.get(key)]

    def _convert_saved(self, checkpoint: dict[str, Any]) -> None:
        for _, saved, states in self._editable(checkpoint):
            self._to_apex(saved, states)

    def _convert_loaded(self, checkpoint: dict[str, Any]) -> None:
        """Takes apex's checkpoints and torch's. Options that one lacks keep their values."""
        for group, saved, states in self._editable(checkpoint):
            self._from_apex(group, saved, states)


class CountingOptimizer(ApexOptimizer):
    """Keeps one `step` in each group, which advances together with the weights."""

    # Whether `lr` and `step` are tensors beside the parameters, so that no step waits for a GPU.
    def _keeps_tensors(self) -> bool:
        return False

    def _place(self, group: Group, values: Group, steps: int) -> None:
        """Gives `values` the form that suits `group`. No two groups may share a tensor."""
        values["step"] = steps
        if self._keeps_tensors():
            device = device_of(group)
            values["step"] = torch.tensor([steps], dtype=torch.int32, device=device)
            values["lr"] = torch.as_tensor(values["lr"], dtype=torch.float32).to(device, copy=True)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        # From the start, since distributed checkpointing restores only the keys that it finds.
        self._place(param_group, param_group, _whole_number(param_group.get("step", 0)))

    def _count_step(self) -> list[Commit]:
        found_inf = getattr(self, "found_inf", None)  # set by GradScaler
        commits: list[Commit] = []
        for group in self.param_groups:
            if not group["params"]:  # DeepSpeed's ZeRO-3 steps each group with the others emptied
                continue
            count = group.get("step", 0)
            if type(count) is int or not isinstance(count, Tensor):  # the first is much quicker
                count += not found_inf
                commits.append(functools.partial(operator.setitem, group, "step", count))
            elif isinstance(found_inf, Tensor):  # without waiting for a GPU
                taken = found_inf.to(count.device).reshape(()) == 0
                commits.append(functools.partial(count.add_, taken))
            else:
                commits.append(functools.partial(count.add_, int(not found_inf)))
        return commits

    def _from_apex(self, group: Group, saved: Group, states: States) -> None:
        # Torch counts for each parameter. The furthest has taken the most of the group's steps.
        counts = [each.pop("step") for each in (saved, *dict(states).values()) if "step" in each]
        super()._from_apex(group, saved, states)
        self._place(group, saved, max(map(_whole_number, counts), default=0))


def device_of(*groups: Group) -> torch.device:
    params = (param for group in groups for param in group["params"])
    return next((param.device for param in params), torch.device("cpu"))


def _entries(state: State) -> State:
    """A copy. Unflattening puts `{}` for each key that is in use but not in apex's layout."""
    return {key: value for key, value in state.items() if not isinstance(value, dict) or value}


def drop_unused_counts(states: States) -> None:
    """Where apex has no count, ours is saved only if it seeds some rounding."""
    for param, state in states:
        arrays = [value for value in (param, *state.values()) if isinstance(value, Tensor)]
        if all(array.dtype.to_real().itemsize > 2 for array in arrays):
            state.pop("step", None)


def _whole_number(count: Any) -> int:
    number = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
    if not (isinstance(number, int | float) and number >= 0 and number % 1 == 0):
        raise load_error(f"'step' must be a whole number of at least 0, but is {count!r}")
    return int(number)


@functools.cache
def _cached_rule(make: Callable[..., Rule], *modes: object) -> Rule:
    return make(*map(bool, modes))


def counted_rule(name: str, sources: Mapping[str, Source], **stages: Source) -> Rule:
    """For a `CountingOptimizer`."""
    given = Source(lambda group: group.get("step", 0) + (COUNTED not in group))
    return Rule(name, {"given_step": given, **sources}, stages, added=frozenset({"step"}))


def refuse_amsgrad(optimizer: ApexOptimizer, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{type(optimizer).__name__} has no AMSGrad variant, as in apex")


def load_error(problem: str) -> ValueError:
    return ValueError(f"fused_optim: cannot load the checkpoint: {problem}. Nothing was changed.")
