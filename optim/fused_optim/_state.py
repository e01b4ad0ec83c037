"""The form of optimizer state: which shape and device each entry has, and what it starts as."""

import sys
from collections.abc import Collection
from typing import Any, ClassVar

import torch

from fused_optim import _dtypes, _formats
from fused_optim._rule import Group, Rule

State = dict[str, Any]

PLAIN_TYPES = (torch.nn.Parameter, torch.Tensor)
# The dimension that each of Adafactor's states averages over.
_FACTORED_DIMS = {"row_var": -1, "col_var": -2}
# Each parameter holds its own copy of these optimizer-wide counts.
SHARED_COUNTERS = ("accumulated_calls", "ema_step")
STAGE_KEYS = frozenset(
    {*SHARED_COUNTERS, "accumulated_grad", "accumulated_grad_count", "ema", "master_weight"}
)


def parameter_name(group: Group, group_index: int, index: int) -> str:
    """The native code calls this too, for its errors."""
    place = f"param_groups[{group_index}]['params'][{index}]"
    names = group.get("param_names", ())
    return f"parameter '{names[index]}' ({place})" if index < len(names) else f"parameter {place}"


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


def has_kernels(group: Group, param: torch.Tensor) -> bool:
    """False for a parameter that torch's own code steps, and whose state keeps torch's form."""
    if type(param) not in PLAIN_TYPES:
        param = local(param)
        if type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return False
    return (param.is_cpu or param.is_cuda) and not group.get("differentiable")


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
    dtype = _dtypes.of_counter(key, param, getattr(value, "dtype", None))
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


class WithState(torch.optim.Optimizer):
    """Makes the state that a rule needs. A subclass may say what it starts as, and how wide."""

    _rule: ClassVar[Rule]

    def _initial_value(self, key: str, group: Group, state: State) -> Any:
        """What a new state entry holds."""
        return 0

    def _array_dtype(self, key: str, group: Group, param: torch.Tensor) -> torch.dtype:
        """What a state array is stored in, when it is made and when it is loaded."""
        wide_keys = self._wide_keys(group)
        asks_int8 = group.get("state_dtype") == torch.int8 and key not in wide_keys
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

    def _shared_counts(self) -> State:
        """Where a parameter that joins late takes up the optimizer-wide counts."""
        states = [state for state in self.state.values() if isinstance(state, dict)]
        return {
            key: next((state[key] for state in states if key in state), 0)
            for key in SHARED_COUNTERS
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
        old = self.state.get(param, {})
        if problem := old and find_problem(self._rule, param, old):
            name = name_among(self.param_groups, param)
            raise RuntimeError(f"fused_optim: {name}: {problem}. Nothing was changed.")
        state = dict(old)
        # Torch's loader expects the rule's counters in any state that is not empty.
        for key in dict.fromkeys(
            [*(key for key in self._rule.required_counters if key not in old), *keys]
        ):
            if (value := old.get(key)) is None:
                value = shared[key] if key in shared else self._initial_value(key, group, old)
            if key in self._rule.counters:
                state[key] = new_counter(key, param, value)
            else:
                state[key] = new_array(
                    key, param, float(value), self._array_dtype(key, group, param)
                )
        return state
