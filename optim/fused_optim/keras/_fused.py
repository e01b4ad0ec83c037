"""Turns one `apply` of a Keras optimizer into one call of the op."""

import functools
import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import keras
import torch
from torch import Tensor

from fused_optim._native import _C
from fused_optim._rule import op_options, op_stages
from fused_optim.keras._base import Optimizer, Variables
from fused_optim.keras._tensors import (
    as_tensor,
    check_shape,
    dense,
    engine_takes,
    stored,
    writable,
)

_HAS_GRAD, _ACCUMULATING, _AVERAGED = range(3)  # the op's roles

# The methods whose work the op does. A subclass that replaces one needs Keras's own `apply`.
_FUSED_METHODS = frozenset(
    {
        "update_step",
        "assign",
        "assign_add",
        "assign_sub",
        "_backend_apply_gradients",
        "_backend_update_step",
        "_backend_increment_gradient_accumulators",
        "_backend_reset_gradient_accumulators",
        "_clip_gradients",
        "_clip_by_norm",
        "_apply_weight_decay",
        "_update_model_variables_moving_average",
    }
)

# Hyperparameters are read at every call, since callbacks change them. They seldom differ.
_options = functools.lru_cache(op_options)
_stages = functools.lru_cache(op_stages)


@functools.cache
def _tensor_positions(rule: str) -> list[int]:
    """Of the learning rate and the count, in both groups. As tensors they can stay on a GPU."""
    names = _C.describe_rule(rule)["options"]
    return [first + names.index(name) for first in (0, len(names)) for name in ("lr", "given_step")]


@functools.cache
def _added_names(cls: type) -> frozenset[str]:
    """What a class defines beyond Keras's classes and ours."""
    ours = ("keras.", "fused_optim.")
    return frozenset(
        name for base in cls.__mro__ if not base.__module__.startswith(ours) for name in vars(base)
    )


class Member(NamedTuple):
    """A variable that takes part in a call."""

    variable: keras.Variable
    position: int  # among those that the optimizer was built on
    role: int
    grad: Tensor | None = None


class FusedOptimizer(Optimizer):
    """Goes before a Keras optimizer among the bases, which keeps its arguments, variables and config.

    A subclass names its rule, the rule's options, and the variables that hold the rule's arrays.
    """

    _rule: ClassVar[str]
    built: bool

    def _rule_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def _slots(self) -> list[Variables]:
        """For each of the rule's arrays in use, a list with an entry for every model variable."""
        raise NotImplementedError

    def _rule_state(self, members: list[Member]) -> list[list[Tensor]]:
        """The rule's arrays, for each of these."""
        slots = self._slots()
        return [writable([slot[member.position] for slot in slots]) for member in members]

    def _rule_scalars(self, members: list[Member]) -> list[Tensor]:
        """The rule's scalar for each of these, if it has one."""
        return []

    def _finish(self, members: list[Member], scalars: list[Tensor]) -> None:
        """Brings up to date whatever Keras stores in another form than the rule does."""

    def update_step(self, gradient: Any, variable: keras.Variable, learning_rate: Any) -> None:
        """Keras's own update of one variable, for subclasses to build on."""
        super().update_step(dense(gradient), variable, learning_rate)

    def apply(self, grads: Sequence[Any], trainable_variables: Variables | None = None) -> None:
        """Updates the variables from their gradients, which may be dense, sparse COO or None."""
        if not self._apply_fused(grads, trainable_variables, self.loss_scale_factor):
            super().apply(grads, trainable_variables)

    def _overrides(self, names: frozenset[str]) -> bool:
        added = _added_names(type(self))  # type: ignore[arg-type]
        return not (names.isdisjoint(added) and vars(self).keys().isdisjoint(names))

    # A compiled train step has nothing to gain from tracing this, and would break its graph often.
    @torch.compiler.disable
    def _apply_fused(self, grads: Sequence[Any], variables: Variables | None, scale: Any) -> bool:
        """Divides by `scale` and applies. False, with nothing changed, if this is a case for Keras."""
        if len(grads) == 0 or self._overrides(_FUSED_METHODS):
            return False
        if variables is None and not self.built:
            return False
        variables = list(self._trainable_variables if variables is None else variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"Received {len(grads)} gradients for {len(variables)} variables. Pass one for "
                "each variable, or None where there is none."
            )
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
            self.built = True
        self._check_variables_are_known(variables)
        if not engine_takes(map(stored, self._trainable_variables)):
            return False

        # Not the base class's version: the op takes sparse gradients as they are.
        grads, variables = super(Optimizer, self)._filter_empty_gradients(grads, variables)
        trained, overwritten, new_values = [], [], []
        for grad, variable in zip(map(as_tensor, grads), variables, strict=True):
            if variable.overwrite_with_gradient:
                check_shape(grad, variable, "gradient")
                overwritten.append(variable)
                new_values.append(dense(grad))
            else:
                trained.append(
                    Member(variable, self._get_variable_index(variable), _HAS_GRAD, grad)
                )

        [calls] = writable([self._iterations])
        call = calls + 1
        if trained:
            self._step(trained + self._without_grads(trained), call, scale)
        if overwritten:  # after the op, which may refuse its arguments
            self._overwrite_variables_directly_with_gradients(new_values, overwritten)
        if trained and self.gradient_accumulation_steps:
            self._clear_other_accumulators(call)
        for variable, *_ in trained:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))
        calls.copy_(call)
        return True

    def _without_grads(self, trained: list[Member]) -> list[Member]:
        """Their averages still advance, and their accumulators are cleared with the others."""
        if not (self.gradient_accumulation_steps or self.use_ema):
            return []
        role = _ACCUMULATING if self.gradient_accumulation_steps else _AVERAGED
        present = {member.position for member in trained}
        return [
            Member(variable, position, role)
            for position, variable in enumerate(self._trainable_variables)
            if position not in present and not variable.overwrite_with_gradient
        ]

    def _clear_other_accumulators(self, call: Tensor) -> None:
        """The end of a window also clears those of variables that the op never sees."""
        pairs = zip(self._trainable_variables, self._accumulated_gradients, strict=True)
        others = [total for variable, total in pairs if variable.overwrite_with_gradient]
        for total in writable(others):
            total.masked_fill_(call % self.gradient_accumulation_steps == 0, 0)

    def _stage_list(self) -> list[float]:
        each, overall, value = (
            max(float(limit or 0), 0)
            for limit in (self.clipnorm, self.global_clipnorm, self.clipvalue)
        )
        return _stages(
            max_grad_norm=each or overall,
            clip_each_tensor=each > 0,
            norm_eps=0,
            max_grad_value=0 if each or overall else value,
            accumulation_steps=self.gradient_accumulation_steps or 1,
            ema_decay=float(self.ema_momentum) if self.use_ema else -1,
            ema_overwrite_every=(self.use_ema and self.ema_overwrite_frequency) or 0,
            ema_every_call=bool(self.use_ema),
            keep_grads=True,
        )

    def _state_list(self, members: list[Member], scalars: list[Tensor]) -> list[Tensor]:
        """The op's `state`: for each member the rule's arrays, the stages', then the rule's scalar."""
        ruled = [member for member in members if member.role != _AVERAGED]
        arrays, remaining_scalars = iter(self._rule_state(ruled)), iter(scalars)
        staged = [self._accumulated_gradients] if self.gradient_accumulation_steps else []
        staged += [self._model_variables_moving_average] if self.use_ema else []
        state = []
        for member in members:
            if member.role != _AVERAGED:
                state += next(arrays)
            if staged:
                state += writable([slot[member.position] for slot in staged])
            if scalars and member.role != _AVERAGED:
                state.append(next(remaining_scalars))
        return state

    def _step(self, members: list[Member], call: Tensor, scale: Any) -> None:
        decay = 0.0 if self.weight_decay is None else float(self.weight_decay)
        decayed, spared = list[Member](), list[Member]()
        for member in members:
            (decayed if decay and self._use_weight_decay(member.variable) else spared).append(
                member
            )
        members = decayed + spared
        ruled = [member for member in members if member.role != _AVERAGED]
        scalars = self._rule_scalars(ruled)

        options = {name: float(value) for name, value in self._rule_options().items()}
        arguments = (
            writable([member.variable for member in members]),
            [member.grad for member in members if member.role == _HAS_GRAD],
            self._state_list(members, scalars),
            _options(self._rule, weight_decay=decay, decoupled_weight_decay=True, **options)
            + _options(self._rule, **options),
            [_number(self.learning_rate), call] * 2,
            _tensor_positions(self._rule),
            [len(decayed), len(spared)],
            [member.role for member in members],
            self._stage_list(),
            None if scale is None else _number(scale),
        )
        try:
            torch.ops.fused_optim.step(self._rule, *arguments)
        except RuntimeError as error:
            error.args = (_with_names(str(error), members),)
            raise
        self._finish(ruled, scalars)


def _number(value: Any) -> Tensor:
    if isinstance(value, keras.Variable):
        value = value.value
    if isinstance(value, Tensor):
        return value
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _with_names(message: str, members: list[Member]) -> str:
    return re.sub(
        r"params\[(\d+)\]",
        lambda match: f"variable '{members[int(match[1])].variable.path}'",
        message,
    )
