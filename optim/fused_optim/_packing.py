"""int8 state as a checkpoint holds it: where no other optimizer can take its codes for numbers.

Nesting the codes under the array's own key would be plainer. But torch.distributed.checkpoint
matches entries by their paths, and in a broadcast it silently passes over those that differ. So
that key keeps a leaf, whatever the dtype. Its flattened form restores only the keys of the live
state, so the codes go under that of their scales.
"""

from typing import Any

import torch
from torch import Tensor

from fused_optim._rule import Rule

# The flattened form takes only tensors and numbers. No float holds this one, so all arithmetic
# with it raises.
PLACEHOLDER = 2**1024


def is_placeholder(value: Any) -> bool:
    return type(value) is int and value == PLACEHOLDER


def packed(rule: Rule, state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    for name, key in rule.scales.items():
        if getattr(codes := state.get(key), "dtype", None) == torch.int8:
            scales = {"scales": state[name]} if name in state else {}  # format 1 has none
            state[key], state[name] = PLACEHOLDER, {"codes": codes, **scales}
    return state


def unpacked(rule: Rule, state: dict[str, Any]) -> dict[str, Any]:
    """A placeholder that has no codes is left. Codes that have no placeholder are dropped: they
    are the optimizer's old ones, which a distributed load of wider state did not replace."""
    names = [name for name in state if name in rule.scales and isinstance(state[name], dict)]
    state = dict(state)
    for name in names:
        parts = state.pop(name)
        if is_placeholder(state.get(key := rule.scales[name])) and "codes" in parts:
            state[key] = _as_bytes(parts["codes"], torch.int8)
            if "scales" in parts:
                state[name] = _as_bytes(parts["scales"], torch.uint8)
    return state


def _as_bytes(part: Any, dtype: torch.dtype) -> Any:
    """Torch's loader casts them to the parameter's dtype, which holds every byte exactly."""
    return part.to(dtype) if isinstance(part, Tensor) else part
