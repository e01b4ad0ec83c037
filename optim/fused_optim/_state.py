"""The form of optimizer state: which dtype and device each entry has, and what it starts as."""

import sys
from typing import Any

import torch

from fused_optim import _formats
from fused_optim._rule import Group, Rule

State = dict[str, Any]

_WIDER = {
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.complex32: torch.complex64,
}
# Sums and averages that take many small additions, and so are never narrower than fp32.
_WIDE_ARRAYS = frozenset({"accumulated_grad", "ema"})
# States that are weights in another form, and so are never narrower than the weights.
WEIGHT_ARRAYS = frozenset({"ax", "linear"})
# The dimension that each of Adafactor's states averages over.
_FACTORED_DIMS = {"row_var": -1, "col_var": -2}
# Each parameter holds its own copy of these optimizer-wide counts.
SHARED_COUNTERS = ("accumulated_calls", "ema_step")
STAGE_KEYS = frozenset({*_WIDE_ARRAYS, *SHARED_COUNTERS, "accumulated_grad_count", "master_weight"})


def parameter_name(group: Group, group_index: int, index: int) -> str:
    place = f"param_groups[{group_index}]['params'][{index}]"
    names = group.get("param_names", ())
    return f"parameter '{names[index]}' ({place})" if index < len(names) else f"parameter {place}"


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Without importing torch.distributed.tensor, which takes a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def has_kernels(group: Group, param: torch.Tensor) -> bool:
    """False for a parameter that torch's own code steps, and whose state keeps torch's form."""
    plain = local(param)
    dispatches_itself = type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        (plain.is_cpu or plain.is_cuda)
        and not dispatches_itself
        and not group.get("differentiable")
    )


def array_dtype(key: str, param: torch.Tensor, chosen: torch.dtype | None) -> torch.dtype:
    """By default the parameter's, except that squared gradients would underflow in fp16."""
    wide = _WIDER.get(param.dtype, param.dtype)
    if key == "master_weight":
        return torch.int16 if param.dtype == torch.bfloat16 else torch.float32
    if wide != torch.float32 or key in _WIDE_ARRAYS:
        return wide
    if chosen is None or (key in WEIGHT_ARRAYS and chosen != wide):
        return param.dtype if param.dtype == torch.bfloat16 else wide
    return chosen


def array_shape(key: str, param: torch.Tensor) -> list[int]:
    shape = list(param.shape)
    if key in _FACTORED_DIMS and len(shape) > 1:
        shape[_FACTORED_DIMS[key]] = 1
    return shape


def empty_array(key: str, param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Laid out like the parameter, so that one index serves both."""
    if key in _FACTORED_DIMS:
        return param.new_empty(array_shape(key, param), dtype=dtype)
    return torch.empty_like(param, dtype=dtype)


def new_array(key: str, param: torch.Tensor, value: float, dtype: torch.dtype) -> torch.Tensor:
    if key == "ema" or (key == "master_weight" and dtype.is_floating_point):
        return param.detach().to(dtype, copy=True)
    if dtype == torch.int8 and value == 0:
        return param.new_zeros(_formats.compact_shape(param), dtype=dtype)
    if dtype == torch.int8:
        return _formats.compress(torch.full_like(param, value, dtype=torch.float32))
    if value == 0 and key not in _FACTORED_DIMS:
        return torch.zeros_like(param, dtype=dtype)
    return empty_array(key, param, dtype).fill_(
        complex(value, value) if dtype.is_complex else value
    )


def new_counter(key: str, param: torch.Tensor, value: Any) -> torch.Tensor:
    """Always a tensor of its own, on the parameter's device."""
    # fp32 stops counting at 2**24, which an overwrite period must not notice.
    keeps_double = (
        key == "exp_avg_norm" and param.dtype.to_real() == torch.float64
    )  # not one of torch's
    wide = (
        key == "ema_step"
        or keeps_double
        or torch.float64
        in (
            torch.get_default_dtype(),
            getattr(value, "dtype", None),
        )
    )
    dtype = torch.float64 if wide else torch.float32
    if isinstance(value, torch.Tensor):
        plain: torch.Tensor = local(value)
        return plain.detach().reshape(()).to(param.device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=param.device)


def find_problem(rule: Rule, param: torch.Tensor, state: State) -> str | None:
    """Why `state` cannot be this parameter's, if it cannot."""
    for key, value in state.items():
        if value is None:
            continue
        if isinstance(value, torch.Tensor) and value.is_meta:
            return f"state '{key}' has no data: it is on the meta device"
        if key in rule.counters:
            is_number = (
                value.numel() == 1 and not value.is_complex()
                if isinstance(value, torch.Tensor)
                else isinstance(value, int | float)
            )
            if not is_number:
                return f"state '{key}' must be a single number, but is {value!r}"
        elif key in rule.arrays:
            if not isinstance(value, torch.Tensor):
                return f"state '{key}' must be a tensor, but is a {type(value).__name__}"
            shape = array_shape(key, param)
            if value.dtype == torch.int8 and key not in STAGE_KEYS:
                shape, fits = _formats.compact_shape(param), not param.is_complex()
            elif key == "master_weight":
                fits = param.itemsize > 2 or value.dtype == array_dtype(key, param, None)
            else:
                fits = value.is_complex() if param.is_complex() else value.is_floating_point()
            if not fits:
                return f"state '{key}' has dtype {value.dtype}, which does not go with the parameter's {param.dtype}"
            if list(value.shape) != shape:
                return (
                    f"state '{key}' has shape {list(value.shape)}, but the parameter needs {shape}"
                )
    present = {key for key, value in state.items() if value is not None} - STAGE_KEYS
    # Counters alone are what a frozen parameter with a moving average has.
    untrained = present <= rule.counters and float(state.get("step") or 0) == 0
    if (lacking := rule.required(param.dim()) - present) and not untrained:
        return f"its state lacks {sorted(lacking)}; is it from another kind of optimizer?"
    return None
