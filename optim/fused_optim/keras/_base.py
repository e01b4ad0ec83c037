"""The base class for optimizers written in Python, which adds sparse tensors to Keras's."""

from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from fused_optim.keras._tensors import (
    check_shape,
    coalesced,
    dense,
    entries,
    is_sparse,
    with_entries,
    writable,
)

Variables = Sequence[keras.Variable]


class Optimizer(keras.optimizers.Optimizer):
    """`keras.optimizers.Optimizer`, for an `update_step` that takes sparse gradients.

    A sparse COO gradient reaches `update_step` coalesced, unscaled and clipped; with
    `gradient_accumulation_steps` the mean arrives dense. Given a sparse value, `assign`,
    `assign_add` and `assign_sub` change only the entries that it lists.
    """

    def assign(self, variable: keras.Variable, value: Any) -> None:
        if is_sparse(value):
            _scatter(variable, value, add=False)
        else:
            super().assign(variable, value)

    def assign_add(self, variable: keras.Variable, value: Any) -> None:
        if is_sparse(value):
            _scatter(variable, value, add=True)
        else:
            super().assign_add(variable, value)

    def assign_sub(self, variable: keras.Variable, value: Any) -> None:
        if is_sparse(value):
            _scatter(variable, -coalesced(value), add=True)
        else:
            super().assign_sub(variable, value)

    def _filter_empty_gradients(
        self, grads: Sequence[Any], variables: Variables
    ) -> tuple[list[Any], Variables]:
        """The first that `apply` does with gradients, and so the place to refuse a bad one."""
        grads, variables = super()._filter_empty_gradients(grads, variables)
        ready = []
        for grad, variable in zip(grads, variables, strict=True):
            if is_sparse(grad):
                check_shape(grad, variable, "gradient")
            meets_dense = self.gradient_accumulation_steps or variable.overwrite_with_gradient
            ready.append(dense(grad) if meets_dense else coalesced(grad))
        return ready, variables

    def _clip_gradients(self, grads: Sequence[Any]) -> list[Any]:
        # Zeros add nothing to a norm, and every kind of clipping leaves them zero.
        grads = [coalesced(grad) for grad in grads]
        clipped = super()._clip_gradients([entries(grad) for grad in grads])
        return [with_entries(*pair) for pair in zip(grads, clipped, strict=True)]

    def _apply_weight_decay(self, variables: Variables) -> None:
        decayed = [each for each in variables if self.weight_decay and self._use_weight_decay(each)]
        if decayed:
            writable(decayed)  # Keras decays in place, even in a stateless scope
            super()._apply_weight_decay(decayed)


@torch.no_grad()
def _scatter(variable: keras.Variable, value: Tensor, add: bool) -> None:
    check_shape(value, variable, "sparse value")
    value = coalesced(value)
    [target] = writable([variable])
    value = value.to(target.device, target.dtype)
    if add:
        target.add_(value)
    elif value.sparse_dim() > 0:
        target[tuple(value.indices())] = value.values()
    elif len(value.values()) > 0:  # with no sparse dimension, the one entry is the whole tensor
        target.copy_(value.values()[0])
