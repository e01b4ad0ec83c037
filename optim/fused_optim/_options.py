"""The keyword-only options that every optimizer takes: their values, and their place in groups."""

import sys
import traceback
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, TypedDict

import torch

from fused_optim._rule import Group


class Options(TypedDict, total=False):
    """Each applies to the whole optimizer. docs/stages.md and docs/precision.md describe them."""

    max_grad_norm: float | None
    max_grad_value: float | None
    skip_nonfinite: bool
    accumulation_steps: int
    ema_decay: float | None
    ema_overwrite_every: int | None
    state_dtype: torch.dtype | None
    master_weights: bool
    stochastic_rounding: bool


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
    # Not float16, in which squared gradients underflow.
    "state_dtype": (
        lambda value: value in (torch.float32, torch.bfloat16, torch.int8),
        "torch.float32, torch.bfloat16 or torch.int8",
    ),
    "master_weights": _FLAG,
    "stochastic_rounding": _FLAG,
}
_OFF = {
    "skip_nonfinite": False,
    "accumulation_steps": 1,
    "master_weights": False,
    "stochastic_rounding": False,
}
NAMES = frozenset(_VALID)


def options_in(source: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a group or a call turns on. Raises for an invalid value."""
    found = {}
    for name, (is_valid, expected) in _VALID.items():
        if (value := source.get(name)) is None:
            continue
        if not is_valid(value):
            raise ValueError(f"{name} must be {expected}, but is {value!r}")
        if value != _OFF.get(name):
            found[name] = value
    if "ema_overwrite_every" in found and "ema_decay" not in found:
        raise ValueError("ema_overwrite_every needs ema_decay")
    if "master_weights" in found and "stochastic_rounding" in found:
        raise ValueError("stochastic_rounding has no use with master_weights, which lose nothing")
    return found


def common_options(groups: list[Group]) -> dict[str, Any]:
    """The options of all the groups, which must agree."""
    first, *rest = [options_in(group) for group in groups]
    for other in rest:
        if other != first:
            name = min(name for name in NAMES if other.get(name) != first.get(name))
            raise ValueError(
                f"{name} applies to the whole optimizer, but differs between parameter groups"
            )
    return first


def check_range(low: float, high: float, **values: float | torch.Tensor) -> None:
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        if not low <= value < high:
            raise ValueError(f"Invalid {name}: {value}; it must be at least {low} and below {high}")


def _called_by_zero() -> bool:
    """ZeroRedundancyOptimizer tells the optimizer that it builds nothing, but it is the caller."""
    zero = "torch.distributed.optim.zero_redundancy_optimizer"
    return zero in sys.modules and any(
        frame.f_globals.get("__name__") == zero for frame, _ in traceback.walk_stack(None)
    )


class WithOptions(torch.optim.Optimizer):
    """Keeps the options in the groups, and the same in all of them."""

    # Group keys that torch's namesake lacks, beyond the shared options.
    _own_keys: ClassVar[tuple[str, ...]] = ()

    _has_options = False
    _inside_zero = False

    def _set_options(self, options: Mapping[str, Any], **own: Any) -> None:
        """Only what is turned on enters the groups, so a plain optimizer has torch's exactly."""
        self._inside_zero = _called_by_zero()
        if options or any(own.values()) or not all(map(NAMES.isdisjoint, self.param_groups)):
            self._enter_options(options, own)
        if self.defaults.get("fused") and self.defaults.get("differentiable"):
            raise RuntimeError("`fused` does not support `differentiable`")
        self._apply_defaults()

    def _enter_options(self, options: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        if unknown := options.keys() - NAMES:
            raise TypeError(
                f"{type(self).__name__}.__init__() got an unexpected keyword argument "
                f"'{min(unknown)}'"
            )
        chosen = options_in(options) | {key: value for key, value in own.items() if value}
        for group in self.param_groups:
            group.update(chosen | group)
        self.defaults.update(chosen | common_options(self.param_groups))
        self._refuse_partial_norm()

    def _refuse_partial_norm(self) -> None:
        for name in ("max_grad_norm", "skip_nonfinite") if self._inside_zero else ():
            if self.param_groups[0].get(name):
                raise ValueError(
                    f"{name} cannot be used inside ZeroRedundancyOptimizer, where each rank's "
                    "optimizer sees only some of the gradients. Set it to None, and call "
                    "fused_optim.clip_grad_norm_ before step()."
                )

    def _apply_defaults(self) -> None:
        self._has_options = True
        # Only on request: trainers treat an optimizer with this flag differently.
        if self.defaults.get("fused"):
            self._step_supports_amp_scaling = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._has_options and isinstance(param_group, dict):
            in_use = options_in(self.param_groups[0])
            common_options([self.param_groups[0], in_use | param_group])
            param_group.update(in_use | param_group)
        super().add_param_group(param_group)

    def _own_options(self, group: Group) -> dict[str, Any]:
        return options_in(group) | {key: group[key] for key in self._own_keys if group.get(key)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._apply_defaults()
