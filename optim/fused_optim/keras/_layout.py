"""Puts a Keras optimizer's variables in the order in which the op takes them."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras

from fused_optim._descriptors import describe
from fused_optim.keras._base import Optimizer, Variables


class Role(enum.IntEnum):
    """The op's `roles`."""

    HAS_GRAD = 0
    ACCUMULATING = 1
    AVERAGED = 2


class Member(NamedTuple):
    """A variable that takes part in a call."""

    variable: keras.Variable
    position: int  # among those that the optimizer was built on
    role: Role
    places: dict[str, int]  # in the op's `state`, by key


class Layout:
    """For one choice of variables with gradients. It holds no tensors, so it outlives theirs.

    `given` are the caller's variables, and `missing` says which of them have no gradient.
    `slots` has, for each state key of `rule` in use, an entry for every variable of the model.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        given: Variables,
        missing: Sequence[bool],
        rule: str,
        slots: Mapping[str, Variables],
    ) -> None:
        # Indices here are into the caller's gradients.
        present = [(index, variable) for index, variable in enumerate(given) if not missing[index]]
        self.overwritten = [pair for pair in present if pair[1].overwrite_with_gradient]
        trained = [pair for pair in present if not pair[1].overwrite_with_gradient]
        self.trained = [variable for _, variable in trained]

        groups: tuple[list[tuple[int | None, keras.Variable]], ...] = ([], [])
        for index, variable in (*trained, *((None, each) for each in self._others(optimizer))):
            groups[0 if optimizer._use_weight_decay(variable) else 1].append((index, variable))
        self.group_sizes = [len(group) for group in groups]
        ordered = groups[0] + groups[1]
        self.variables = [variable for _, variable in ordered]
        self.grad_indices = [index for index, _ in ordered if index is not None]

        accumulates = optimizer.gradient_accumulation_steps
        idle = Role.ACCUMULATING if accumulates else Role.AVERAGED
        slots = dict(slots)
        if accumulates:
            slots["accumulated_grad"] = optimizer._accumulated_gradients
        if optimizer.use_ema:
            slots["ema"] = optimizer._model_variables_moving_average
        in_use = [traits for key, traits in describe(rule).states.items() if key in slots]
        self.members: list[Member] = []
        self.state: list[keras.Variable] = []
        for index, variable in ordered:
            position = optimizer._get_variable_index(variable)
            role = idle if index is None else Role.HAS_GRAD
            places = {}
            for traits in in_use:
                if traits.is_for(variable.ndim) and (traits.of_stage or role != Role.AVERAGED):
                    places[traits.key] = len(self.state)
                    self.state.append(slots[traits.key][position])
            self.members.append(Member(variable, position, role, places))
        self.roles = [int(member.role) for member in self.members]

    def _others(self, optimizer: Optimizer) -> Variables:
        """Those with no gradient whose averages advance, or whose accumulators are cleared."""
        if not (optimizer.gradient_accumulation_steps or optimizer.use_ema):
            return []
        trained = set(map(id, self.trained))
        return [
            variable
            for variable in optimizer._trainable_variables
            if id(variable) not in trained and not variable.overwrite_with_gradient
        ]
