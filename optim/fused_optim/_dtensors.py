"""Between a DTensor and this rank's part of it. A plain tensor is its own part."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing torch.distributed.tensor, which takes a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def placed_like(model: Any, part: Tensor, shape: Sequence[int] | None = None) -> Any:
    """The tensor of which this rank has `part`. It has `model`'s shape unless one is given.

    Unlike `DTensor.from_local`, this leaves a part that is on the host there.
    """
    if not is_dtensor(model):
        return part
    whole = model if shape is None else torch.empty(shape, device="meta")
    meta = type(model._spec.tensor_meta)(whole.shape, whole.stride(), part.dtype)
    spec = dataclasses.replace(model._spec, tensor_meta=meta)
    return type(model)(part, spec, requires_grad=False)


def sharded_like(model: Any, tensor: Tensor) -> Any:
    """For a tensor that each rank has whole. Nothing is sent."""
    if not is_dtensor(model) or is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)


def viewed_as(tensor: Any, dtype: torch.dtype) -> Any:
    """The same bits. DTensor has no such view of its own."""
    return placed_like(tensor, local(tensor).view(dtype))


def cuts(tensor: Any) -> dict[int, int]:
    """Into how many parts each dimension is cut, for those that are."""
    parts: dict[int, int] = {}
    for axis, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if hasattr(placement, "dim") and (ranks := tensor.device_mesh.size(axis)) > 1:
            ways = ranks * getattr(placement, "split_factor", 1)
            parts[placement.dim] = parts.get(placement.dim, 1) * ways
    return parts
