"""Brings a checkpoint's state into the form that the kernels take, before any of it is installed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fused_optim import _formats, _options, _state
from fused_optim._rule import Group, Rule

DtypeOf = Callable[[str, Group, torch.Tensor], torch.dtype]


@dataclass
class Sealed:
    """Hides a tensor from torch's loader, which would cast it to its parameter's dtype."""

    tensor: torch.Tensor


def unseal(state: dict[Any, Any]) -> None:
    """Also drops empty entries, which a mere look at `optimizer.state` leaves and torch's Adagrad trips on."""
    for param in [
        param for param, entries in state.items() if isinstance(entries, dict) and not entries
    ]:
        del state[param]
    for entries in state.values():
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if isinstance(value, Sealed):
                entries[key] = value.tensor


def _restored_array(
    key: str, group: Group, param: torch.Tensor, saved: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    if saved.is_sparse:  # torch's SGD keeps its momentum so
        saved = saved.to_dense()
    if dtype == torch.int8:
        saved = saved.to(param.device)
        return (
            saved.clone(memory_format=torch.contiguous_format)
            if saved.dtype == dtype
            else _formats.compress(saved)
        )
    if saved.dtype == torch.int8:
        saved = _formats.expand(saved, param).to(dtype)
    if key == "master_weight":
        dtype = saved.dtype
    elif dtype == torch.bfloat16 and saved.dtype != dtype and not group.get("state_dtype"):
        dtype = torch.float32  # no saved bit is dropped to match a narrow parameter
    if (saved.dtype, saved.device, saved.stride()) == (dtype, param.device, param.stride()):
        return saved
    return _state.empty_array(key, param, dtype).copy_(saved.detach())


def _restored(
    rule: Rule, group: Group, param: torch.Tensor, saved: dict[str, Any], dtype_of: DtypeOf
) -> dict[str, Any]:
    state = dict(saved)
    for key, value in saved.items():
        if value is not None and key in rule.counters:
            state[key] = Sealed(_state.new_counter(key, param, value))
        elif value is not None and key in rule.arrays:
            state[key] = Sealed(
                _restored_array(key, group, param, value, dtype_of(key, group, param))
            )
    return state


def prepared(
    rule: Rule,
    groups: list[Group],
    own_keys: tuple[str, ...],
    dtype_of: DtypeOf,
    checkpoint: dict[str, Any],
) -> dict[str, Any]:
    """A checked copy of `checkpoint`. Options of ours that it lacks keep their present values."""
    if [len(group["params"]) for group in groups] != [
        len(group["params"]) for group in checkpoint["param_groups"]
    ]:
        return checkpoint  # for torch's loader to refuse
    kept = (*_options.NAMES, *own_keys)
    saved_groups = [
        {key: group[key] for key in kept if key in group} | saved
        for group, saved in zip(groups, checkpoint["param_groups"], strict=True)
    ]
    _options.common_options(saved_groups)
    state = dict(checkpoint["state"])
    for group_index, (group, saved_group) in enumerate(zip(groups, saved_groups, strict=True)):
        for index, (param, saved_id) in enumerate(
            zip(group["params"], saved_group["params"], strict=True)
        ):
            saved = checkpoint["state"].get(saved_id)
            if not saved or not _state.has_kernels(saved_group, param):
                continue
            master = getattr(saved.get("master_weight"), "dtype", None)
            if (master, param.dtype) in (
                (torch.int16, torch.float16),
                (torch.float32, torch.bfloat16),
            ):
                saved = {
                    key: value for key, value in saved.items() if key != "master_weight"
                }  # the model was cast
            if problem := _state.find_problem(rule, param, saved):
                name = _state.parameter_name(group, group_index, index)
                raise ValueError(
                    f"fused_optim: cannot load {name}: {problem}. Nothing was changed."
                )
            state[saved_id] = _restored(rule, saved_group, param, saved, dtype_of)
    return {**checkpoint, "state": state, "param_groups": saved_groups}


def for_torch(groups: list[Group], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy without the shared options and their state, and with int8 state as fp32."""
    state = dict(checkpoint["state"])
    for group, saved_group in zip(groups, checkpoint["param_groups"], strict=True):
        for param, saved_id in zip(group["params"], saved_group["params"], strict=True):
            entries = {
                key: _formats.expand(value, param)
                if getattr(value, "dtype", None) == torch.int8
                else value
                for key, value in state.pop(saved_id, {}).items()
                if key not in _state.STAGE_KEYS
            }
            if (
                any(getattr(value, "ndim", 0) for value in entries.values())
                or float(entries.get("step", 0)) > 0
            ):
                state[saved_id] = entries
    saved_groups = [
        {key: value for key, value in group.items() if key not in _options.NAMES}
        for group in checkpoint["param_groups"]
    ]
    return {**checkpoint, "state": state, "param_groups": saved_groups}
