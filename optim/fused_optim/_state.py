"""The form of optimizer state: which shape and device each entry has, and what it starts as."""

import sys
from collections.abc import Collection
from typing import Any, ClassVar

import torch

from fused_optim import _dtypes, _formats
from fused_optim._base import OptimizerBase
from fused_optim._native import _C
from fused_optim._rule import Group, Rule, parameter_name

State = dict[str, Any]
# Parameters, each with its group and the keys that its state lacks.
Missing = list[tuple[Group, torch.Tensor, list[str]]]

PLAIN_TYPES = (torch.nn.Parameter, torch.Tensor)
# The dimension that each of Adafactor's states averages over.
_FACTORED_DIMS = {"row_var": -1, "col_var": -2}
WINDOW_KEYS = frozenset({"accumulated_grad", "accumulated_grad_count", "accumulated_calls"})
_SHARED_KEYS = frozenset({*WINDOW_KEYS, "ema_step"})
STAGE_KEYS = frozenset({*WINDOW_KEYS, "ema", "ema_step", "master_weight"})


def name_among(groups: list[Group], param: torch.Tensor) -> str:
    return next(
        parameter_name(group, group_index, index)
        for group_index, group in enumerate(groups)
        for index, other in enumerate(group["params"])
        if other is param
    )


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Without importing torch.distributed.tensor, which takes a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def viewed_as(tensor: Any, dtype: torch.dtype) -> Any:
    """The same bits. DTensor has no such view of its own."""
    if not is_dtensor(tensor):
        return tensor.view(dtype)
    return type(tensor).from_local(
        local(tensor).view(dtype),
        tensor.device_mesh,
        tensor.placements,
        shape=tensor.shape,
        stride=tensor.stride(),
    )


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """False for a subclass that dispatches for itself, other than a DTensor."""
    return (
        type(tensor) in PLAIN_TYPES
        or type(local(tensor)).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def asks_for_state(group: Group) -> bool:
    """Whether this looks like the step that torch.distributed.checkpoint runs only to get state.

    A warm-up also starts at an lr of 0, and one rank's real gradients may all be zero. But a
    training loop has autograd on.
    """
    if torch.is_grad_enabled() or group["lr"] != 0:
        return False
    grads = [param.grad for param in group["params"] if param.grad is not None]
    return not any(grad.is_sparse or grad.is_meta or local(grad).any() for grad in grads)


def shared_counts(groups: list[Group], states: dict[torch.Tensor, Any]) -> State:
    """The optimizer-wide counts, of which each parameter holds a copy, for one that joins late.

    Only a parameter that is still in a group, and has the array that goes with a count, is sure to
    have kept that count.
    """

    def find(key: str, *arrays: str) -> Any:
        for array in arrays:
            for group in groups:
                for param in group["params"]:
                    if array in (state := states.get(param, ())) and key in state:
                        return state[key]
        return 0

    return {
        "accumulated_calls": find("accumulated_calls", "accumulated_grad", "ema"),
        "ema_step": find("ema_step", "ema"),
    }


def has_kernels(group: Group, param: torch.Tensor) -> bool:
    """False for a parameter that torch's own code steps, and whose state keeps torch's form."""
    return (
        _is_ordinary(param)
        and not _C.why_no_kernels(param.device)
        and not group.get("differentiable")
    )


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
    if key == "ema" or (key == "master_weight" and dtype.itemsize > param.itemsize):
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


def new_counter(
    key: str, param: torch.Tensor, value: Any, group: Group | None = None
) -> torch.Tensor:
    """Always a tensor of its own, on the parameter's device."""
    dtype = _dtypes.of_counter(key, group or {}, param, getattr(value, "dtype", None))
    if isinstance(value, torch.Tensor):
        plain: torch.Tensor = local(value)
        return plain.detach().reshape(()).to(param.device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=param.device)


def copy_counters(counters: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """In one transfer and a few launches. Each copy has its own storage, as safetensors demands."""
    return list(torch._foreach_mul(torch.stack(counters).to(device).unbind(), 1))


def find_problem(rule: Rule, param: torch.Tensor, state: State) -> str | None:
    """Why `state` cannot be this parameter's, if it cannot."""
    for key, value in state.items():
        if value is None:
            continue
        if isinstance(value, torch.Tensor) and value.is_meta:
            return f"state '{key}' has no data: it is on the meta device"
        if key in rule.arrays and isinstance(value, torch.Tensor) and not _is_ordinary(value):
            return (
                f"state '{key}' is a {type(local(value)).__name__}, another library's storage "
                "format. Replace it with a plain tensor first, as by its dequantize()"
            )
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
            if not _dtypes.fits(key, param, value.dtype):
                return (
                    f"state '{key}' has dtype {value.dtype}, "
                    f"which does not go with the parameter's {param.dtype}"
                )
            compact = value.dtype == torch.int8 and key not in STAGE_KEYS
            shape = _formats.compact_shape(param) if compact else array_shape(key, param)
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


class WithState(OptimizerBase):
    """Makes the state that a rule needs. A subclass may say what it starts as, and how wide."""

    _rule: ClassVar[Rule]
    _takes_complex: ClassVar[bool] = True
    # Torch's classes count the step that only makes state, and so do ours, to give their results.
    # Not those whose first update is special: it would be lost.
    _counts_empty_step: ClassVar[bool] = False

    def _count_empty_step(self, group: Group, state: State) -> None:
        if (
            self._counts_empty_step
            and "step" in state
            and not state.keys() <= {"step", *STAGE_KEYS}
        ):
            state["step"] += 1

    def _initial_value(self, key: str, group: Group, state: State) -> Any:
        """What a new state entry holds."""
        return 0

    def _array_dtype(self, key: str, group: Group, param: torch.Tensor) -> torch.dtype:
        """What a state array is stored in, when it is made and when it is loaded."""
        wide_keys = self._wide_keys(group)
        asks_int8 = _dtypes.of_state(group) == torch.int8 and key not in wide_keys
        if asks_int8 and is_dtensor(param):
            raise RuntimeError(
                "fused_optim: state_dtype=torch.int8 cannot be used with DTensor parameters, "
                "since its blocks could not be resharded. Use torch.bfloat16."
            )
        return _dtypes.of_array(key, group, param, wide_keys, self._fine_keys(group))

    def _wide_keys(self, group: Group) -> Collection[str]:
        """States for which 16 bits are too few. They take at least fp32."""
        return ()

    def _fine_keys(self, group: Group) -> Collection[str]:
        """States for which int8 is too coarse. They take bf16 instead."""
        return ()

    def _completed_states(self, missing: Missing) -> dict[torch.Tensor, State]:
        joins_stage = any(not _SHARED_KEYS.isdisjoint(keys) for _, _, keys in missing)
        shared = shared_counts(self.param_groups, self.state) if joins_stage else {}
        with torch.inference_mode(False), torch.no_grad():
            return {
                param: self._completed(group, param, keys, shared) for group, param, keys in missing
            }

    def _completed(
        self, group: Group, param: torch.Tensor, keys: list[str], shared: State
    ) -> State:
        """A copy of a parameter's state in which `keys` are usable."""
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "fused_optim: run one step before capturing a CUDA graph, "
                "or every replay would reset the state"
            )
        if param.is_complex() and not self._takes_complex:
            raise RuntimeError(f"{type(self).__name__} does not support complex parameters")
        old = self.state.get(param, {})
        if problem := old and find_problem(self._rule, param, old):
            name = name_among(self.param_groups, param)
            raise RuntimeError(f"fused_optim: {name}: {problem}. Nothing was changed.")
        state = dict(old)
        if "accumulated_grad" in keys and "accumulated_calls" in old:  # it may have missed calls
            state["accumulated_calls"] = new_counter(
                "accumulated_calls", param, shared["accumulated_calls"]
            )
        # Torch's loader expects the rule's counters in any state that is not empty.
        for key in dict.fromkeys(
            [*(key for key in self._rule.required_counters if key not in old), *keys]
        ):
            if (value := old.get(key)) is None:
                value = shared[key] if key in shared else self._initial_value(key, group, old)
            if key in self._rule.counters:
                state[key] = new_counter(key, param, value, group)
            else:
                state[key] = new_array(
                    key, param, float(value), self._array_dtype(key, group, param)
                )
        return state
