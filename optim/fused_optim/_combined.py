"""One optimizer over several, each of which gives its rule to its own groups."""

from collections.abc import Iterable
from typing import Any, Unpack

from torch import Tensor

from fused_optim import _members, _options
from fused_optim._engine import FusedOptimizer
from fused_optim._modes import WithModes
from fused_optim._options import MEMBER, Stages
from fused_optim._rule import Group, Rule
from fused_optim._state import Missing, State


class Combined(FusedOptimizer):
    """Steps several optimizers as one: one norm, one skip, one window, one checkpoint.

    `param_groups` are the members' own, in order, each with its member's index under the key
    "member". `add_param_group` reads that key too, and takes the last member without it.

    Args:
        optimizers: optimizers of fused_optim, which share no parameter and have no stages.
        stages: `max_grad_norm` and the other options that apply to all parameters at once.
    """

    optimizers: tuple[FusedOptimizer, ...]

    def __init__(self, optimizers: Iterable[FusedOptimizer], **stages: Unpack[Stages]) -> None:
        if isinstance(optimizers, FusedOptimizer):
            raise TypeError("fused_optim: Combined takes a list of optimizers")
        self.optimizers = members = tuple(optimizers)
        if not members:
            raise ValueError("fused_optim: Combined got an empty list of optimizers")
        if storage := stages.keys() & _options.STORAGE:
            raise TypeError(f"fused_optim: give {min(storage)} to the members, not to Combined")
        for index, member in enumerate(members):
            _members.check_member(index, member)
        _members.check_sums(members)
        # The members stay as they were until nothing can be refused any more.
        copies = [
            {key: value for key, value in group.items() if key not in _options.STAGES}
            | {MEMBER: index}
            for index, member in enumerate(members)
            for group in member.param_groups
        ]
        _members.check_disjoint(copies)
        super().__init__(copies, _shared_defaults(members))
        self._set_options(stages)

        self.param_groups = [group for member in members for group in member.param_groups]
        for group, copy in zip(self.param_groups, copies, strict=True):
            group.update(copy)
        for member in members:
            member._drop_unused_state()
            self.state.update(member.state)
        self._enrol_members()

    def _enrol_members(self) -> None:
        for index, member in enumerate(self.optimizers):
            if not _members.shows(member, self.state):
                _members.enrol(self, index, member)

    def _adopt_state(self, member: FusedOptimizer) -> None:
        """Someone has assigned `member.state`, as is common to reset an optimizer."""
        share = _members.StateShare(self.state, member.param_groups)
        for param in list(share):
            del share[param]
        share.update(member.state)
        vars(member).update(state=share)

    def _completed_states(self, missing: Missing) -> dict[Tensor, State]:
        self._unwrapped()._enrol_members()  # someone may have assigned `self.state`
        return super()._completed_states(missing)

    def _member_of(self, group: Group) -> FusedOptimizer:
        index: int = group.get(MEMBER, -1)
        return self.optimizers[index]

    def _rules_for(self, groups: list[Group]) -> list[Rule]:
        rules: list[Any] = []
        for group in groups:
            member = self._member_of(group)
            if type(member.state) is not _members.StateShare:  # type: ignore[comparison-overlap]
                self._adopt_state(member)
            member._opt_called = True  # type: ignore[attr-defined]  # its own scheduler looks
            if "max_momentum" in group and "betas" not in self.defaults:
                _follow_cycled_momentum(group, member)
            rules.append(member._rules_for([group]))
        return rules

    def train(self, mode: bool = True) -> None:
        """Passes the call on to the schedule-free members."""
        for member in self.optimizers:
            if isinstance(member, WithModes):
                member.train(mode)

    def eval(self) -> None:
        self.train(False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._is_built:
            self.param_groups.append(param_group)
            return
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        index = param_group.setdefault(MEMBER, len(self.optimizers) - 1)
        if type(index) is not int or not 0 <= index < len(self.optimizers):
            raise ValueError(
                f"fused_optim: '{MEMBER}' must be the index of one of the "
                f"{len(self.optimizers)} optimizers, but is {index!r}"
            )
        member = self.optimizers[index]
        type(member).add_param_group(member, param_group)
        self.param_groups.append(param_group)
        try:
            _members.check_disjoint(self.param_groups)
            self._unwrapped()._check_ranks([])
        except Exception:
            del self.param_groups[-1], member.param_groups[-1]
            raise

    def _loaded_group(self, group: Group, saved: Group) -> Group:
        if saved.get(MEMBER) != group.get(MEMBER):
            raise ValueError(
                "fused_optim: this checkpoint is not from a Combined with the same members and "
                "groups, in the same order. To take over separate optimizers' checkpoints, load "
                "each into its member before combining them. Nothing was changed."
            )
        return super()._loaded_group(group, saved)

    def torch_state_dict(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """A checkpoint for each member, which torch's class of that name can continue from."""
        return [member.torch_state_dict() for member in self.optimizers]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enrol_members()


def _shared_defaults(members: tuple[FusedOptimizer, ...]) -> dict[str, Any]:
    """Only what schedulers and trainers look for. A new group takes its own member's defaults."""
    each = [member.defaults for member in members]
    defaults = {"lr": each[0]["lr"]}
    if all(one.get("fused") for one in each):
        defaults["fused"] = True
    if all("betas" in one for one in each):
        defaults["betas"] = each[0]["betas"]
    elif moving := [one for one in each if one.keys() & {"momentum", "betas"}]:
        defaults["momentum"] = moving[0].get("betas", [moving[0].get("momentum")])[0]
    return defaults


def _follow_cycled_momentum(group: Group, member: FusedOptimizer) -> None:
    """OneCycleLR and CyclicLR write one key into all groups: 'momentum', unless all have betas."""
    if "betas" in member.defaults and "momentum" in group:
        group["betas"] = (group["momentum"], *group["betas"][1:])
