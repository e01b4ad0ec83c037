"""Dynamic loss scaling that reads the gradients once, and leaves unscaling to the fused update."""

from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from fused_optim._norms import joint_norm
from fused_optim.keras._base import Optimizer, Variables
from fused_optim.keras._fused import FusedKerasOptimizer
from fused_optim.keras._optimizers import serializable
from fused_optim.keras._overrides import overrides
from fused_optim.keras._tensors import as_tensor, coalesced, dense, engine_takes, entries, writable


@serializable
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """`keras.optimizers.LossScaleOptimizer`, for dense and sparse gradients.

    It wraps any Keras optimizer. One of this module's unscales within its own pass.
    """

    def stateless_apply(
        self, optimizer_variables: Sequence[Any], grads: Sequence[Any], trainable_variables: Any
    ) -> Any:
        """Keras's version for this class goes around `apply`. The general one calls it."""
        owner = keras.optimizers.Optimizer
        if overrides(self):
            owner, grads = keras.optimizers.LossScaleOptimizer, [dense(grad) for grad in grads]
        return owner.stateless_apply(self, optimizer_variables, grads, trainable_variables)

    @torch.compiler.disable
    def apply(self, grads: Sequence[Any], trainable_variables: Variables | None = None) -> None:
        """Applies finite gradients, or else skips the update and halves the scale."""
        if not self.built:
            if trainable_variables is None:
                raise ValueError(
                    "This optimizer is not built: pass the variables with the gradients, or call "
                    "`optimizer.build(trainable_variables)` first."
                )
            with keras.name_scope(self.name, caller=self):
                self.build(trainable_variables)
        if overrides(self):
            super().apply([dense(grad) for grad in grads], trainable_variables)
            return
        grads = [coalesced(grad) for grad in grads]  # once, for the check and the update
        if not self.check_finite(grads):
            self._stateful_handle_non_finite_grads()
            return
        self._apply_inner(grads, trainable_variables)
        finite_steps, scale = writable([self.step_counter, self.dynamic_scale])
        if int(finite_steps.add_(1)) == self.dynamic_growth_steps:
            finite_steps.zero_()
            scale.detach().mul_(2)

    def check_finite(self, grads: Sequence[Any]) -> Tensor:
        """Whether no gradient holds an inf or a NaN, as a boolean tensor."""
        # Coalesced, since finite duplicates can have an infinite sum.
        tensors = [as_tensor(entries(coalesced(grad))) for grad in grads if grad is not None]
        if not engine_takes(tensors) or len({tensor.device for tensor in tensors}) != 1:
            return as_tensor(super().check_finite(tensors))
        return joint_norm(tensors, tensors[0].device) < torch.inf

    def _apply_inner(self, grads: list[Any], variables: Variables | None) -> None:
        inner, scale = self.inner_optimizer, self.dynamic_scale.value
        fuses = isinstance(inner, FusedKerasOptimizer) and not overrides(inner, "apply")
        if fuses and inner._apply_fused(grads, variables, scale):
            return
        if not isinstance(inner, Optimizer):
            grads = [dense(grad) for grad in grads]
        pairs = zip(grads, variables or self._trainable_variables, strict=True)
        unscaled = [
            grad if grad is None or variable.overwrite_with_gradient else as_tensor(grad) / scale
            for grad, variable in pairs
        ]
        inner.apply(unscaled, variables)
