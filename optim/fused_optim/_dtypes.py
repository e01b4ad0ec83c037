"""Which dtype each entry of the state is stored in, when it is made and when it is loaded.

TorchScript compiles the first two functions for the functional classes, so they use no globals.
"""

import torch
from torch import Tensor

from fused_optim._descriptors import Precision, StateTraits
from fused_optim._rule import Group

# The values of `state_dtype`. Not float16, in which squared gradients underflow.
CHOICES: dict[str | torch.dtype, torch.dtype] = {
    form: dtype
    for dtype in (torch.float32, torch.bfloat16, torch.int8)
    for form in (dtype, str(dtype), str(dtype).removeprefix("torch."))
}


def wide(param: Tensor) -> torch.dtype:
    """The parameter's dtype, with 32 bits in place of 16."""
    dtype = param.dtype
    if dtype in [torch.bfloat16, torch.float16]:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def default(param: Tensor) -> torch.dtype:
    """The parameter's dtype, except that squared gradients would underflow in fp16."""
    return param.dtype if param.dtype == torch.bfloat16 else wide(param)


def chosen_by(group: Group) -> torch.dtype | None:
    """Other code may write a name into a group at any time, as ZeroRedundancyOptimizer does."""
    if (name := group.get("state_dtype")) is not None and name not in CHOICES:
        raise ValueError(f'state_dtype must be "float32", "bfloat16" or "int8", but is {name!r}')
    return None if name is None else CHOICES[name]


def _of_master_weight(param: Tensor) -> torch.dtype:
    """A bf16 parameter is the upper half of its fp32 weight, so only the lower half is stored.

    Those bits pose as bfloat16, since no collective takes int16. They are never used as numbers.
    """
    return torch.bfloat16 if param.dtype == torch.bfloat16 else torch.float32


def least_precision(traits: StateTraits, group: Group) -> int:
    widened = traits.wide_with and group.get(traits.wide_with)
    return Precision.BITS_32 if widened else traits.least_precision


def of_array(traits: StateTraits, group: Group, param: Tensor) -> torch.dtype:
    """What the group asks for, or the state's least precision if that is more."""
    if traits.key == "master_weight":
        return _of_master_weight(param)
    least, chosen = least_precision(traits, group), chosen_by(group)
    as_the_weights = least == Precision.AS_THE_WEIGHTS
    if least == Precision.BITS_32:
        return wide(param)
    if group.get("master_weights") and (chosen is None or as_the_weights):
        return wide(param)
    if chosen is None or wide(param) != torch.float32:
        return default(param)
    if as_the_weights and chosen != torch.float32:
        return default(param)
    return torch.bfloat16 if chosen == torch.int8 and least == Precision.BITS_16 else chosen


def of_loaded_array(key: str, group: Group, saved: torch.dtype, new: torch.dtype) -> torch.dtype:
    """`new` is what the array would be made in."""
    if key == "master_weight":
        return saved
    if new == torch.bfloat16 and saved not in (new, torch.int8) and not group.get("state_dtype"):
        return torch.float32  # no saved bit is dropped to match a narrow parameter
    return new


def of_counter(
    traits: StateTraits, group: Group, param: Tensor, saved: torch.dtype | None = None
) -> torch.dtype:
    """Torch's float32 stops counting at 2**24, so it serves only where that does no harm."""
    rounds = wide(param) != param.dtype or chosen_by(group) in (torch.bfloat16, torch.int8)
    double = (
        torch.float64 in (saved, torch.get_default_dtype())
        or (traits.key == "step" and rounds)  # it seeds the noise
        or traits.key == "ema_step"  # it times the overwrite
        or (
            traits.least_precision == Precision.AS_THE_WEIGHTS
            and param.dtype.to_real() == torch.float64
        )
    )
    return torch.float64 if double else torch.float32


def fits(traits: StateTraits, param: Tensor, dtype: torch.dtype) -> bool:
    """Whether an array of this dtype can be converted into the parameter's state."""
    if traits.key == "master_weight":
        return (
            param.itemsize > 2
            or dtype == _of_master_weight(param)
            or (param.dtype, dtype) == (torch.bfloat16, torch.int16)
        )
    if dtype == torch.int8:
        return not traits.of_stage and not param.is_complex()
    return dtype.is_complex if param.is_complex() else dtype.is_floating_point


def is_other_half(param: Tensor, master_weight: torch.dtype | None) -> bool:
    """Whether a master weight was saved for fp16 and the model is now bf16, or the reverse."""
    return (param.dtype, master_weight) in (
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
    )
