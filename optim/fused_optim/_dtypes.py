"""Which dtype each entry of the state is stored in, when it is made and when it is loaded.

TorchScript compiles the first two functions for the functional classes, so they use no globals.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fused_optim._rule import Group

_BY_NAME = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
# Sums and averages that take many small additions, and so are never narrower than fp32.
_SUMS = frozenset({"accumulated_grad", "ema"})
# States that are weights in another form, and so are never narrower than the weights.
_WEIGHTS = frozenset({"ax", "linear"})


def wide(param: Tensor) -> torch.dtype:
    """The parameter's dtype, with 32 bits in place of 16."""
    if param.dtype in [torch.bfloat16, torch.float16, torch.complex32]:
        return torch.promote_types(param.dtype, torch.float32)
    return param.dtype


def default(param: Tensor) -> torch.dtype:
    """The parameter's dtype, except that squared gradients would underflow in fp16."""
    return param.dtype if param.dtype == torch.bfloat16 else wide(param)


def of_state(group: Mapping[str, Any]) -> Any:
    """The group's `state_dtype`, which may be given by name, as it is in a checkpoint."""
    chosen = group.get("state_dtype")
    return _BY_NAME.get(chosen, chosen) if isinstance(chosen, str) else chosen


def name_state_dtypes(optimizer: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> None:
    """A `state_dict` hook. Torch cannot gather a distributed checkpoint that holds a dtype."""
    for group in checkpoint["param_groups"]:
        if chosen := group.get("state_dtype"):
            group["state_dtype"] = str(chosen).removeprefix("torch.")


def _of_master_weight(param: Tensor) -> torch.dtype:
    """A bf16 parameter is the upper half of its fp32 weight, so only the lower half is stored.

    Those bits pose as bfloat16, since no collective takes int16. They are never used as numbers.
    """
    return torch.bfloat16 if param.dtype == torch.bfloat16 else torch.float32


def of_array(
    key: str, group: Group, param: Tensor, wide_keys: Collection[str], fine_keys: Collection[str]
) -> torch.dtype:
    """Whatever the group asks for, `wide_keys` have at least 32 bits, and `fine_keys` 16."""
    if key == "master_weight":
        return _of_master_weight(param)
    if key in wide_keys or key in _SUMS:
        return wide(param)
    chosen = of_state(group)
    if group.get("master_weights") and (chosen is None or key in _WEIGHTS):
        return wide(param)
    if chosen is None or wide(param) != torch.float32:
        return default(param)
    if key in _WEIGHTS and chosen != torch.float32:
        return default(param)
    return torch.bfloat16 if chosen == torch.int8 and key in fine_keys else chosen


def of_loaded_array(key: str, group: Group, saved: torch.dtype, new: torch.dtype) -> torch.dtype:
    """`new` is what the array would be made in."""
    if key == "master_weight":
        return saved
    if new == torch.bfloat16 and saved not in (new, torch.int8) and not group.get("state_dtype"):
        return torch.float32  # no saved bit is dropped to match a narrow parameter
    return new


def of_counter(
    key: str, group: Group, param: Tensor, saved: torch.dtype | None = None
) -> torch.dtype:
    """Torch's float32 stops counting at 2**24, so it serves only where that does no harm."""
    rounds = wide(param) != param.dtype or of_state(group) in (torch.bfloat16, torch.int8)
    double = (
        torch.float64 in (saved, torch.get_default_dtype())
        or (key == "step" and rounds)  # it seeds the noise
        or key == "ema_step"  # it times the overwrite
        or (key == "exp_avg_norm" and param.dtype.to_real() == torch.float64)  # not one of torch's
    )
    return torch.float64 if double else torch.float32


def fits(key: str, param: Tensor, dtype: torch.dtype) -> bool:
    """Whether an array of this dtype can be converted into the parameter's state."""
    if key == "master_weight":
        return (
            param.itemsize > 2
            or dtype == _of_master_weight(param)
            or (param.dtype, dtype) == (torch.bfloat16, torch.int16)
        )
    if dtype == torch.int8:
        return key not in _SUMS and not param.is_complex()
    return dtype.is_complex if param.is_complex() else dtype.is_floating_point


def is_other_half(param: Tensor, master_weight: torch.dtype | None) -> bool:
    """Whether a master weight was saved for fp16 and the model is now bf16, or the reverse."""
    return (param.dtype, master_weight) in (
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
    )
