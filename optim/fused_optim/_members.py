"""An optimizer that has joined a `Combined` shows its share of it, and does not act alone."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import Any, NoReturn

import torch

from fused_optim import _options
from fused_optim._engine import FusedOptimizer
from fused_optim._options import MEMBER
from fused_optim._rule import Group, Rule

# Each would act on a part of the model, or never take effect. The values are the public names.
_WHOLE_ONLY = {
    "_step_groups": "step",
    "load_state_dict": "load_state_dict",
    "ema_weights": "ema_weights",
    "register_step_pre_hook": "register_step_pre_hook",
    "register_step_post_hook": "register_step_post_hook",
}


class StateShare(MutableMapping[Any, Any]):
    """A member's `state`: the entries of the whole that belong to its parameters."""

    def __init__(self, whole: dict[Any, Any], groups: list[Group]) -> None:
        self._whole, self._groups = whole, groups

    def __getitem__(self, param: Any) -> Any:
        return self._whole[param]

    def __setitem__(self, param: Any, state: Any) -> None:
        self._whole[param] = state

    def __delitem__(self, param: Any) -> None:
        del self._whole[param]

    def __contains__(self, param: object) -> bool:
        return param in self._whole

    def get(self, param: Any, default: Any = None) -> Any:
        return self._whole.get(param, default)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (p for group in self._groups for p in group["params"] if p in self._whole)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A member that is copied alone is an ordinary optimizer."""
        return defaultdict, (dict, dict(self))


def check_member(index: int, member: Any) -> None:
    name = f"fused_optim: optimizers[{index}], a {type(member).__name__},"
    # Not apex's classes, whose rule follows their attributes, and whose groups hold state.
    if not isinstance(getattr(type(member), "_rule", None), Rule):
        raise TypeError(
            f"{name} cannot be combined. Use one of fused_optim's own classes with a single rule, "
            "such as fused_optim.AdamW, without a wrapper."
        )
    if type(member).step is not FusedOptimizer.step:
        raise TypeError(f"{name} has its own step(), which would not run. Subclass Combined.")
    if isinstance(member.state, StateShare):
        raise ValueError(f"{name} is in another Combined already. Make a new optimizer.")
    if member._optimizer_step_pre_hooks or member._optimizer_step_post_hooks:
        raise ValueError(f"{name} has step hooks. Register them on the Combined.")
    stages = {key for group in member.param_groups for key in _options.stages_in(group)}
    if stages := stages | ({"norm_group"} if member._norm_group else set()):
        raise ValueError(
            f"{name} has {min(stages)}, which applies to all members at once. Give it to "
            f"Combined, and make the member with {min(stages)}=None."
        )


def check_sums(members: tuple[FusedOptimizer, ...]) -> None:
    summing = [type(each).__name__ for each in members if each._rule.sums_over_all]
    if len(summing) > 1:
        raise ValueError(
            f"fused_optim: only one member may be a {summing[0]}, which learns from all its "
            "parameters together. Give it several groups instead."
        )


def check_disjoint(groups: list[Group]) -> None:
    owners: dict[torch.Tensor, int] = {}
    for group in groups:
        for param in group["params"]:
            if (owner := owners.setdefault(param, group[MEMBER])) != group[MEMBER]:
                raise ValueError(
                    f"fused_optim: a parameter of shape {list(param.shape)} is in both "
                    f"optimizers[{owner}] and optimizers[{group[MEMBER]}]. Give each parameter, "
                    "tied weights included, to one member."
                )


def shows(member: FusedOptimizer, whole: dict[Any, Any]) -> bool:
    """Whether its state is a share of `whole`, which a shallow copy of the `Combined` also has."""
    return isinstance(member.state, StateShare) and member.state._whole is whole


def enrol(combined: FusedOptimizer, index: int, member: FusedOptimizer) -> None:
    """Also after a load, which replaces the groups and the state."""
    member.param_groups = [g for g in combined.param_groups if combined._member_of(g) is member]
    vars(member).update(
        {method: partial(_refuse, name) for method, name in _WHOLE_ONLY.items()},
        _whole=weakref.ref(combined),
        state=StateShare(combined.state, member.param_groups),
        add_param_group=partial(_add_param_group, weakref.proxy(combined), index),
    )


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"fused_optim: this optimizer is a member of a Combined. Call {name}() on the Combined."
    )


def _add_param_group(combined: FusedOptimizer, index: int, param_group: Group) -> None:
    param_group[MEMBER] = index
    combined.add_param_group(param_group)
