"""Gets at the torch tensors behind Keras's variables, and at the entries of sparse ones."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, TypeGuard

import keras
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope
from torch import Tensor

from fused_optim._native import _C
from fused_optim._state import PLAIN_TYPES

# `Variable.value` consults three scopes, which costs more than a small tensor's whole update.
stored = attrgetter("_value")


def readable(variable: keras.Variable) -> Tensor:
    tensor: Tensor = variable.value if in_stateless_scope() else stored(variable)
    return tensor


def writable(variables: Iterable[keras.Variable]) -> list[Tensor]:
    """Tensors to update in place. A stateless scope's belong to its caller, so it gets copies."""
    if in_stateless_scope():
        return [variable.assign(variable.value.detach().clone()) for variable in variables]
    return list(map(stored, variables))


def engine_takes(tensors: Iterable[Tensor]) -> bool:
    """False for sharded tensors, and for devices that have no kernels."""
    kinds = {(type(each), None if each.is_cpu else each.device) for each in tensors}
    return all(cls in PLAIN_TYPES and not (gpu and _C.why_no_kernels(gpu)) for cls, gpu in kinds)


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else keras.ops.convert_to_tensor(value)


def is_sparse(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_sparse


def dense(value: Any) -> Any:
    return coalesced(value).to_dense() if is_sparse(value) else value


def coalesced(value: Any) -> Any:
    """A sparse tensor with each index once, and in range. Anything else as it is."""
    if not is_sparse(value):
        return value
    # Torch does not check indices by default, and coalescing can fold a bad one into a good one.
    return torch.sparse_coo_tensor(
        value._indices(),
        value._values(),
        value.shape,
        is_coalesced=value.is_coalesced(),
        check_invariants=True,
    ).coalesce()


def entries(value: Any) -> Any:
    """The stored numbers of a coalesced tensor. Anything else as it is."""
    return value.values() if is_sparse(value) else value


def with_entries(like: Any, values: Any) -> Any:
    """The inverse of `entries`."""
    if not is_sparse(like):
        return values
    return torch.sparse_coo_tensor(
        like.indices(), values, like.shape, is_coalesced=True, check_invariants=False
    )


def check_shape(value: Tensor, variable: keras.Variable, name: str) -> None:
    if value.shape != tuple(variable.shape):
        raise ValueError(
            f"The {name} for variable '{variable.path}' has shape {tuple(value.shape)}, but must "
            f"have the variable's shape, {tuple(variable.shape)}."
        )
