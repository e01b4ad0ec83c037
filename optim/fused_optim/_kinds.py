"""Tells which of our classes a checkpoint is from, where it has more state than its reader's."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from fused_optim._base import OptimizerBase
from fused_optim._rule import Group, Rule
from fused_optim._state import State


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _classes() -> list[Any]:
    """Those that name a rule, with the rules that have the most state first."""
    ours = {
        cls: rule
        for cls in _descendants(OptimizerBase)
        if cls.__module__.startswith("fused_optim.")
        and isinstance(rule := vars(cls).get("_rule"), Rule)
    }
    return sorted(ours, key=lambda cls: (-len(ours[cls].states), cls.__name__))


def namesake_of(cls: type) -> type:
    """Torch's class of that name, or else `torch.optim.Optimizer`."""
    return next(base for base in cls.__mro__ if base.__module__.startswith("torch.optim"))


def find_other_kind(optimizer: Any, group: Group, dims: int, state: State) -> str | None:
    """A user's own entry may have any name. So another rule must account for all the state that
    this one would read, and find all of its own state and options. Torch's classes take each
    other's checkpoints, and so do their namesakes."""
    known = optimizer._rule.states.keys()
    for cls in _classes():
        rule = cls._rule
        keys = rule.required(dims) - {"step"}
        options = {key for key in rule.group_keys if isinstance(key, str)} - {*rule.carried}
        if (
            state.keys() & known <= rule.states.keys()
            and keys <= state.keys()
            and options <= group.keys()
            and (foreign := keys - known)
            and torch.optim.Optimizer in (namesake_of(cls), namesake_of(type(optimizer)))
        ):
            return (
                f"it is from another kind of optimizer. Its state has {sorted(foreign)}, as that "
                f"of {cls.__name__} does, and would mean something else to "
                f"{type(optimizer).__name__}. Load it into the class that saved it"
            )
    return None
