"""Brings the state of a checkpoint in storage format 1 into the present format."""

from typing import Any

import torch
from torch import Tensor

from fused_optim import _state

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
        key: {**states[key], "master_weight": _state.viewed_as(master, torch.bfloat16)}
        for key, master in masters.items()
        if master.dtype == torch.int16
    }


def _were_integers(masters: list[Tensor]) -> bool:
    """torch.distributed.checkpoint converts what it reads to the dtype that it reads into, and
    leaves no trace of that but in the values."""
    seen: set[float] = set()
    for master in map(_state.local, masters):
        values = [] if master.is_meta else master.flatten()[:_SAMPLE].tolist()
        if not all(value.is_integer() and abs(value) <= 2**15 for value in values):
            return False
        seen.update(values)
    return len(seen) >= _BEYOND_CHANCE
