"""Conversions to and from the compact storage formats, done by the kernels that use them.

All tensors here are plain ones. docs/storage.md describes the formats.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_optim._descriptors import op_options, op_stages

BLOCK = 8
# Shards cut a vector anywhere, and the form of its state must not depend on their number. So only
# one that is longer than any bias, such as a flat buffer of weights, has blocks.
_SHORTEST_VECTOR = 2**18


def scales_key(key: str) -> str:
    return f"{key}_scales"


def scales_shape(shape: Sequence[int]) -> list[int] | None:
    """None for a shape that has no int8 form. A row is the fewest last dimensions that hold whole
    blocks, and never includes the first of several."""
    first = 0 if len(shape) == 1 and shape[0] >= _SHORTEST_VECTOR else 1
    for dim in reversed(range(first, len(shape))):
        if (row := math.prod(shape[dim:])) % BLOCK == 0:
            return [*shape[:dim], row // BLOCK]
    return None


def _recode(
    plain: Tensor, stored: list[Tensor], into_state: bool, divides: bool = False, **stages: float
) -> None:
    rule = "recode_divisor" if divides else "recode"
    options = op_options(rule, given_step=1, into_state=into_state)
    torch.ops.fused_optim.step(
        rule, [plain], [plain], stored, options, [], stages=op_stages(**stages)
    )


def encode(values: Tensor, codes: Tensor, scales: Tensor, divides: bool) -> None:
    """`divides` is the trait of the state that `codes` and `scales` are."""
    plain = values.detach().to(codes.device, torch.float32, copy=True)
    _recode(plain, [codes, scales], into_state=True, divides=divides)


def decode(codes: Tensor, scales: Tensor, divides: bool) -> Tensor:
    values = torch.zeros(codes.shape, dtype=torch.float32, device=codes.device)
    stored = [codes.clone(), scales.to(codes.device, copy=True)]
    _recode(values, stored, into_state=False, divides=divides)
    return values


def master_of(param: Tensor, stored: Tensor) -> Tensor:
    """The fp32 weight that a 16-bit parameter and its state 'master_weight' stand for."""
    weight = torch.zeros_like(param, dtype=torch.float32)
    copies = [weight, stored.to(param.device, copy=True)]
    _recode(param.detach().clone(), copies, into_state=True, master_weights=True)
    return weight
