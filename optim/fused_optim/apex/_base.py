"""What apex's optimizers share: modes as attributes, `set_grad_none`, and a count in each group."""

import functools
from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._checkpoint import has_same_sizes
from fused_optim._engine import FusedOptimizer
from fused_optim._options import check_range
from fused_optim._rule import Group, Rule, Source, constant
from fused_optim._state import State

# One group of a checkpoint: its options, and each parameter that has state, with that state.
States = list[tuple[Tensor, State]]
# Options in others' checkpoints that apex's classes lack, and that it would be wrong to drop.
_UNSUPPORTED = ("amsgrad", "lr_decay", "accumulation_steps")


class ApexOptimizer(FusedOptimizer):
    """A subclass makes its rule from its `_modes`, and may convert checkpoints group by group."""

    # Attributes that choose a form of the rule. As in apex, they are in no group or checkpoint.
    _modes: ClassVar[tuple[str, ...]]
    # Other attributes that a copy or a pickle must keep.
    _attributes: ClassVar[tuple[str, ...]] = ()
    _make_rule: ClassVar[Callable[..., Rule]]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], set_grad_none: bool) -> None:
        ranged = ("lr", "eps", "weight_decay", "momentum")
        check_range(0, inf, **{key: defaults[key] for key in ranged if key in defaults})
        if "betas" in defaults:
            check_range(0, 1, beta1=defaults["betas"][0], beta2=defaults["betas"][1])
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)
        self._set_options({})

    @property
    def _rule(self) -> Rule:  # type: ignore[override]
        return _cached_rule(
            type(self)._make_rule, *[bool(getattr(self, mode)) for mode in self._modes]
        )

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
        saved.update(
            {key: group[key] for key in self.defaults.keys() & group.keys() - saved.keys()}
        )

    def _editable(self, checkpoint: dict[str, Any]) -> Iterator[tuple[Group, Group, States]]:
        """Puts copies of its dicts into `checkpoint`, and yields them beside each live group."""
        states = checkpoint["state"] = dict(checkpoint["state"])
        groups = checkpoint["param_groups"] = [dict(saved) for saved in checkpoint["param_groups"]]
        if not has_same_sizes(self.param_groups, groups):
            return  # for torch's loader to refuse
        for group, saved in zip(self.param_groups, groups, strict=True):
            states.update({key: dict(states[key]) for key in saved["params"] if key in states})
            pairs = zip(group["params"], saved["params"], strict=True)
            yield group, saved, [(param, states[key]) for param, key in pairs if states.get(key)]

    def state_dict(self) -> dict[str, Any]:
        """In apex's layout."""

        def convert(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> None:
            for _group, saved, states in self._editable(checkpoint):
                self._to_apex(saved, states)

        with self.register_state_dict_post_hook(convert, prepend=True):  # before the user's hooks
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes apex's checkpoints and torch's. Options that one lacks keep their values."""

        def convert(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> None:
            for group, saved, states in self._editable(checkpoint):
                self._from_apex(group, saved, states)

        with self.register_load_state_dict_pre_hook(convert):  # on torch's copy of `state_dict`
            super().load_state_dict(state_dict)


class CountingOptimizer(ApexOptimizer):
    """Keeps one `step` in each group, which advances only once a step has succeeded."""

    def _count(self, group: Group, steps: int) -> int | Tensor:
        """The form in which `group` holds a count."""
        return steps

    def _step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = super()._step(closure)
        found_inf = getattr(self, "found_inf", None)  # set by GradScaler
        for group in self.param_groups:
            count = group["step"] if "step" in group else self._count(group, 0)
            if isinstance(count, Tensor) and isinstance(found_inf, Tensor):
                count += found_inf.to(count.device).reshape(()) == 0  # without waiting for a GPU
            else:
                count += not found_inf
            group["step"] = count
        return loss

    def _from_apex(self, group: Group, saved: Group, states: States) -> None:
        super()._from_apex(group, saved, states)
        # Torch counts for each parameter. The furthest has taken the most of the group's steps.
        counts = [each.pop("step") for each in (saved, *dict(states).values()) if "step" in each]
        if counts:
            saved["step"] = self._count(group, max(map(_whole_number, counts)))


def _whole_number(count: Any) -> int:
    number = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
    if not (isinstance(number, int | float) and number >= 0 and number % 1 == 0):
        raise load_error(f"'step' must be a whole number of at least 0, but is {count!r}")
    return int(number)


@functools.cache
def _cached_rule(make: Callable[..., Rule], *modes: bool) -> Rule:
    return make(*modes)


def counted_rule(name: str, sources: Mapping[str, Source], **stages: Source) -> Rule:
    """For a `CountingOptimizer`."""
    given = {"given_step": Source(lambda group: group.get("step", 0) + 1)}
    # Torch's checkpoints bring this key into the groups, where it must not overrule a mode.
    coupled = {"decoupled_weight_decay": constant(False)}
    return Rule(name, {**given, **coupled, **sources}, stages, added=frozenset({"step"}))


def refuse_amsgrad(optimizer: ApexOptimizer, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{type(optimizer).__name__} has no AMSGrad variant, as in apex")


def load_error(problem: str) -> ValueError:
    return ValueError(f"fused_optim: cannot load the checkpoint: {problem}. Nothing was changed.")
