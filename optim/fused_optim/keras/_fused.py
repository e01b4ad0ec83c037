"""Turns one `apply` of a Keras optimizer into one call of the op."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import torch
from torch import Tensor

from fused_optim._descriptors import describe, op_options, op_stages
from fused_optim.keras._base import Optimizer, Variables
from fused_optim.keras._layout import Layout
from fused_optim.keras._overrides import overrides
from fused_optim.keras._tensors import (
    as_tensor,
    check_shape,
    dense,
    engine_takes,
    readable,
    stored,
    writable,
)

Launch = Callable[[list[Tensor]], None]


# Hyperparameters are read at every call, since callbacks change them. They seldom differ.
@functools.lru_cache
def _options(rule: str, decay: float, names: tuple[str, ...], *values: float) -> list[float]:
    """For two groups: with weight decay, and without."""
    options = dict(zip(names, values, strict=True))
    decayed = op_options(rule, weight_decay=decay, decoupled_weight_decay=True, **options)
    return decayed + op_options(rule, **options)


_stages = functools.lru_cache(op_stages)


@functools.cache
def _tensor_positions(rule: str) -> list[int]:
    """Of the learning rate and the count, in both groups. As tensors they can stay on a GPU."""
    names = describe(rule).options
    return [first + names.index(name) for first in (0, len(names)) for name in ("lr", "given_step")]


class FusedKerasOptimizer(Optimizer):
    """Goes before a Keras optimizer among the bases. The latter keeps its arguments, variables
    and config.

    A subclass names its rule, the rule's options, and the variables that hold the rule's arrays.
    """

    _rule: ClassVar[str]
    _last_layout: Layout
    _layout_key: object = None
    built: bool

    def __init__(self, *args: Any, stochastic_rounding: bool = True, **kwargs: Any) -> None:
        """Takes the arguments of Keras's class. `stochastic_rounding=False` rounds 16-bit
        variables to nearest, which loses every update below half their last place."""
        if not isinstance(stochastic_rounding, bool):
            raise ValueError(
                f"stochastic_rounding must be True or False, but is {stochastic_rounding!r}"
            )
        super().__init__(*args, **kwargs)
        self.stochastic_rounding = stochastic_rounding

    def get_config(self) -> dict[str, Any]:
        """By default it is Keras's exactly, so that either class takes it."""
        config: dict[str, Any] = super().get_config()
        return config if self.stochastic_rounding else config | {"stochastic_rounding": False}

    def _rule_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def _slots(self) -> dict[str, Variables]:
        """For each of the rule's arrays in use, a list with an entry for every model variable."""
        raise NotImplementedError

    def _scalars(self) -> dict[str, keras.Variable]:
        """The rule's single numbers, which all variables share."""
        return {}

    def _launch(self, layout: Layout, state: list[Tensor], launch: Launch) -> None:
        """A subclass converts here whatever Keras stores in another form than the rule does."""
        launch(state)

    def update_step(self, gradient: Any, variable: keras.Variable, learning_rate: Any) -> None:
        """Keras's own update of one variable, for subclasses to build on."""
        super().update_step(dense(gradient), variable, learning_rate)

    def apply(self, grads: Sequence[Any], trainable_variables: Variables | None = None) -> None:
        """Updates the variables from their gradients, which may be dense, sparse COO or None."""
        if not self._apply_fused(grads, trainable_variables, self.loss_scale_factor):
            super().apply(grads, trainable_variables)

    # A compiled train step has nothing to gain from tracing this, and would break its graph often.
    @torch.compiler.disable
    def _apply_fused(self, grads: Sequence[Any], variables: Variables | None, scale: Any) -> bool:
        """Divides by `scale` and applies. False, with nothing changed, if Keras must do it."""
        if len(grads) == 0 or overrides(self):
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
        missing = [grad is None for grad in grads]
        layout = self._layout_for(variables, missing)
        if layout is None:
            return False
        if True in missing:  # for Keras's warning, or its error if there is no gradient at all
            super(Optimizer, self)._filter_empty_gradients(grads, variables)
        new_values = []
        for index, variable in layout.overwritten:
            new_values.append(dense(as_tensor(grads[index])))
            check_shape(new_values[-1], variable, "gradient")

        [calls] = writable([self._iterations])
        call = calls + 1
        if layout.trained:
            self._step(layout, grads, call, scale)
        if new_values:  # after the op, which may refuse its arguments
            targets = [variable for _, variable in layout.overwritten]
            self._overwrite_variables_directly_with_gradients(new_values, targets)
        if layout.trained and self.gradient_accumulation_steps:
            self._clear_other_accumulators(call)
        for variable in layout.trained:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))
        calls.copy_(call)
        return True

    def _layout_for(self, variables: Variables, missing: list[bool]) -> Layout | None:
        """The last call's, unless what it depends on has changed. None if the op cannot help."""
        key = (
            [(id(variable), variable.overwrite_with_gradient) for variable in variables],
            missing,
            [*map(id, self._slots().values())],
            self.gradient_accumulation_steps,
            self.use_ema,
        )
        if key != self._layout_key:
            self._check_variables_are_known(variables)
            if not engine_takes(map(stored, self._trainable_variables)):
                return None
            count = len(self._trainable_variables)
            shared = {name: [scalar] * count for name, scalar in self._scalars().items()}
            layout = Layout(self, variables, missing, self._rule, self._slots() | shared)
            self.__dict__.update(_last_layout=layout, _layout_key=key)  # past Keras's tracker
        return self._last_layout

    def _clear_other_accumulators(self, call: Tensor) -> None:
        """The end of a window also clears those of variables that the op never sees."""
        pairs = zip(self._trainable_variables, self._accumulated_gradients, strict=True)
        others = [total for variable, total in pairs if variable.overwrite_with_gradient]
        for total in writable(others):
            total.masked_fill_(call % self.gradient_accumulation_steps == 0, 0)

    def _stage_list(self) -> list[float]:
        each, overall = _limit(self.clipnorm), _limit(self.global_clipnorm)
        return _stages(
            max_grad_norm=each or overall,
            clip_each_tensor=each > 0,
            norm_eps=0,
            max_grad_value=0 if each or overall else _limit(self.clipvalue),
            accumulation_steps=self.gradient_accumulation_steps or 1,
            ema_decay=float(self.ema_momentum) if self.use_ema else -1,
            ema_overwrite_every=(self.use_ema and self.ema_overwrite_frequency) or 0,
            ema_every_call=bool(self.use_ema),
            keep_grads=True,
            stochastic_rounding=self.stochastic_rounding,
        )

    def _step(self, layout: Layout, grads: Sequence[Any], call: Tensor, scale: Any) -> None:
        decay = 0.0 if self.weight_decay is None else float(self.weight_decay)
        options = self._rule_options()

        def launch(state: list[Tensor]) -> None:
            torch.ops.fused_optim.step(
                self._rule,
                writable(layout.variables),
                [as_tensor(grads[index]) for index in layout.grad_indices],
                state,
                _options(self._rule, decay, tuple(options), *map(float, options.values())),
                [_number(self.learning_rate), call] * 2,
                _tensor_positions(self._rule),
                layout.group_sizes,
                layout.roles,
                self._stage_list(),
                None if scale is None else _number(scale),
            )

        try:
            self._launch(layout, writable(layout.state), launch)
        except RuntimeError as error:
            error.args = (_with_names(str(error), layout.variables),)
            raise


def _limit(value: Any) -> float:
    """Keras ignores a clipping limit that is not positive."""
    return max(float(value), 0) if value else 0


def _number(value: Any) -> Tensor:
    if isinstance(value, keras.Variable):
        return readable(value)
    if isinstance(value, Tensor):
        return value
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _with_names(message: str, variables: Variables) -> str:
    return re.sub(
        r"params\[(\d+)\]", lambda match: f"variable '{variables[int(match[1])].path}'", message
    )
