"""Brings the state of a checkpoint in storage format 1 into the present format."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim._dtensors import is_dtensor, local, viewed_as

# An int8 state is rows of 128 codes, each followed by a scale for each 8 of them.
_CODES, _ROW_BYTES = 128, 144
_SAMPLE = 1024
# One bit pattern in 28 is a whole number within int16's range.
_BEYOND_CHANCE = 16


def migrated(states: dict[Any, Any]) -> dict[Any, Any]:
    """Format 1 has a bf16 parameter's master bits as int16."""
    masters = {
        key: master
        for key, state in states.items()
        if isinstance(state, dict)
        and "master_weight" in state
        and isinstance(master := state["master_weight"], Tensor)
    }
    if not masters:
        return states
    halves = {key: master for key, master in masters.items() if master.dtype == torch.bfloat16}
    if _were_integers(list(halves.values())):
        masters |= {key: each.clamp(max=32640).to(torch.int16) for key, each in halves.items()}
    return states | {
        key: {**states[key], "master_weight": viewed_as(master, torch.bfloat16)}
        for key, master in masters.items()
        if master.dtype == torch.int16
    }


def is_int8_state_of(param: Tensor, rows: Tensor) -> bool:
    """The rows do not tell the parameter's shape, but the last is filled up with zeros."""
    count = param.numel()
    if is_dtensor(param) or list(rows.shape) != [-(-count // _CODES), _ROW_BYTES]:
        return False
    return count % _CODES == 0 or not rows[-1, count % _CODES : _CODES].any()


def decode(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """A code is a sign and a magnitude m. Unless m is 0, it is the bf16 number with that sign whose
    next 11 bits are m + 8 * scale - 120."""
    codes = rows[:, :_CODES].unflatten(1, (-1, 8)).to(torch.int16)
    scales = rows[:, _CODES:, None].to(torch.int16) & 0xFF
    magnitudes = codes & 0x7F
    bits = (magnitudes + 8 * scales - 120) << 4 | codes & -0x8000
    values: Tensor = bits.masked_fill_(magnitudes == 0, 0).view(torch.bfloat16)
    return values.flatten()[: math.prod(shape)].reshape(shape).float()


def _were_integers(masters: list[Tensor]) -> bool:
    """torch.distributed.checkpoint converts what it reads to the dtype that it reads into, and
    leaves no trace of that but in the values."""
    seen: set[float] = set()
    for master in map(local, masters):
        values = [] if master.is_meta else master.flatten()[:_SAMPLE].tolist()
        if not all(value.is_integer() and abs(value) <= 2**15 for value in values):
            return False
        seen.update(values)
    return len(seen) >= _BEYOND_CHANCE
