"""The keyword-only options that every optimizer takes. They live in the groups.

The storage options are also in `defaults`, as `lr` is, for groups that are added later.
"""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypedDict

import torch

from fused_optim import _dtypes
from fused_optim._ranks import WithRanks
from fused_optim._rule import Group


class Stages(TypedDict, total=False):
    """These apply to the whole optimizer. docs/stages.md describes them."""

    max_grad_norm: float | None
    max_grad_value: float | None
    skip_nonfinite: bool
    accumulation_steps: int
    ema_decay: float | None
    ema_overwrite_every: int | None
    norm_group: Any


class Storage(TypedDict, total=False):
    """These may differ between groups. docs/precision.md describes them."""

    state_dtype: Literal["float32", "bfloat16", "int8"] | torch.dtype | None
    master_weights: bool
    stochastic_rounding: bool
    offload: bool


class Options(Stages, Storage, total=False):
    """What every optimizer with a rule of its own takes."""


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


_POSITIVE = (lambda value: _is_number(value) and value > 0, "a number above 0")
_COUNT = (
    lambda value: _is_number(value) and isinstance(value, Integral) and 1 <= int(value) < 2**24,
    "a whole number of at least 1, below 2**24",
)
_FLAG = (lambda value: isinstance(value, bool), "True or False")
_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_grad_norm": _POSITIVE,
    "max_grad_value": _POSITIVE,
    "skip_nonfinite": _FLAG,
    "accumulation_steps": _COUNT,
    "ema_decay": (lambda value: _is_number(value) and 0 <= value <= 1, "a number from 0 to 1"),
    "ema_overwrite_every": _COUNT,
    "state_dtype": (
        lambda value: isinstance(value, str | torch.dtype) and value in _dtypes.CHOICES,
        '"float32", "bfloat16" or "int8", or the torch dtype of that name',
    ),
    "master_weights": _FLAG,
    "stochastic_rounding": _FLAG,
    "offload": _FLAG,
}
# What an absent key, or None, stands for.
_IMPLIED = {
    "skip_nonfinite": False,
    "accumulation_steps": 1,
    "master_weights": False,
    "stochastic_rounding": True,
    "offload": False,
}
NAMES = frozenset(_VALID)
STORAGE = frozenset(Storage.__annotations__)
STAGES = NAMES - STORAGE
# In the groups of a `Combined`: the index of the optimizer that serves each.
MEMBER = "member"


def options_in(source: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a group or a call sets to other than their implied values.

    Raises for an invalid value.
    """
    found: dict[str, Any] = {}
    if NAMES.isdisjoint(source):
        return found
    for name, (is_valid, expected) in _VALID.items():
        if (value := source.get(name)) is None:
            continue
        if not is_valid(value):
            raise ValueError(f"{name} must be {expected}, but is {value!r}")
        if value != _IMPLIED.get(name):
            found[name] = _dtypes.CHOICES[value] if name == "state_dtype" else value
    if "ema_overwrite_every" in found and "ema_decay" not in found:
        raise ValueError("ema_overwrite_every needs ema_decay")
    return found


def stages_in(source: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options_in(source).items() if name in STAGES}


def check_groups(groups: list[Group]) -> None:
    """Every option must be valid, and the stages the same in all groups."""
    if all(map(NAMES.isdisjoint, groups)):
        return
    first, *rest = [stages_in(group) for group in groups]
    for other in rest:
        if other != first:
            name = min(name for name in NAMES if other.get(name) != first.get(name))
            raise ValueError(
                f"{name} applies to the whole optimizer, but differs between parameter groups"
            )


def check_range(low: float, high: float, **values: float | torch.Tensor) -> None:
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        if not low <= value < high:
            raise ValueError(f"Invalid {name}: {value}; it must be at least {low} and below {high}")


class WithOptions(WithRanks):
    """An option at its implied value enters no group, so a plain optimizer has torch's exactly."""

    # Group keys that torch's namesake lacks, beyond the shared options.
    _own_keys: ClassVar[tuple[str, ...]] = ()
    # Options that are on unless the constructor or a checkpoint says otherwise.
    _usual_options: ClassVar[Mapping[str, Any]] = {}

    # Options that the user gave for the whole optimizer. No checkpoint overrules them.
    _named: frozenset[str]
    # Likewise storage options that were given in some group, for the groups that have them.
    _named_in_groups: frozenset[str]
    _is_built: bool

    def _fresh_attributes(self) -> dict[str, Any]:
        own = {"_named": frozenset(), "_named_in_groups": frozenset(), "_is_built": False}
        return super()._fresh_attributes() | own

    def _set_options(self, options: Mapping[str, Any], **own: Any) -> None:
        """`own` are further group keys, which enter if they are true."""
        options = dict(options)
        self._set_norm_group(options.pop("norm_group", None))
        if not NAMES.issuperset(options):
            raise TypeError(
                f"{type(self).__name__}.__init__() got an unexpected keyword argument "
                f"'{min(options.keys() - NAMES)}'"
            )
        own = {key: value for key, value in own.items() if value}
        self.defaults.update(own)
        if self.defaults.get("fused") and self.defaults.get("differentiable"):
            raise RuntimeError("`fused` does not support `differentiable`")
        if chosen := own | options_in({**self._usual_options, **options}):
            self.defaults.update({key: chosen[key] for key in chosen if key in STORAGE})
        for group in self.param_groups:
            if chosen or not NAMES.isdisjoint(group):
                group.update(chosen | group | options_in(chosen | group))
        check_groups(self.param_groups)
        if options or own:
            self._named = self._named.union(options, own.keys() & self._own_keys)
        self._finish_building()
        self._check_ranks([])

    def _finish_building(self) -> None:
        self._is_built = True
        # Only on request: trainers treat an optimizer with this flag differently.
        if self.defaults.get("fused"):
            self._step_supports_amp_scaling = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        named = NAMES.intersection(param_group) if isinstance(param_group, dict) else NAMES
        if self._is_built and self.param_groups and isinstance(param_group, dict):
            first = self.param_groups[0]
            in_use = dict.fromkeys(STAGES & self.defaults.keys()) | stages_in(first)
            check_groups([first, new := in_use | param_group])
            param_group.update(new | options_in(new))
        super().add_param_group(param_group)
        if named:
            self._unwrapped()._named |= named - STORAGE
            self._unwrapped()._named_in_groups |= named & STORAGE

    def _named_for(self, group: Group) -> frozenset[str]:
        return self._named | self._named_in_groups.intersection(group)

    def _loaded_group(self, group: Group, saved: Group) -> Group:
        """`saved`, with `group`'s values of the options that the user named or that it lacks."""
        member = self._member_of(group)
        named = self._named | (member._named_for(group) - STAGES)
        kept = NAMES.union(member._own_keys).intersection(group)
        if not (kept or named):
            return saved
        kept -= self._usual_options.keys() - named
        loaded = {key: group[key] for key in group if key in kept} | {
            key: value for key, value in saved.items() if key not in named
        }
        if "ema_decay" in self._named and loaded.get("ema_decay") is None:
            loaded.pop("ema_overwrite_every", None)
        return loaded

    def _beyond_torch(self, group: Group) -> list[str]:
        """The options that `group` asks for, and that torch's own code would ignore."""
        asked = dict.fromkeys(self._named_for(group) & {"stochastic_rounding"}, True)
        asked |= options_in(group)
        return [key for key, value in asked.items() if value is not False] + [
            key for key in self._own_keys if group.get(key)
        ]

    def __getstate__(self) -> dict[str, Any]:
        own = {"_named": self._named, "_named_in_groups": self._named_in_groups}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._finish_building()
