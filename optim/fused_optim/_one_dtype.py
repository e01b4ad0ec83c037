"""FSDP1 with `use_orig_params=True` can gather only state that is all of one dtype. So where ours
is not, it is saved as float32, which holds all of it exactly, and narrowed again on loading."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim._dtensors import local, viewed_as
from fused_optim._dtypes import chosen_by
from fused_optim._placement import is_flattened
from fused_optim._rule import Group
from fused_optim._state import State


def is_needed_by(param: Tensor) -> bool:
    return is_flattened(param) and not hasattr(param, "_is_flat_param")


def widen(groups: list[Group], checkpoint: dict[str, Any]) -> None:
    """Master bits become the whole numbers that they spell."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    states = checkpoint["state"]
    ids = [
        saved_id
        for group, saved in zip(groups, checkpoint["param_groups"], strict=True)
        for param, saved_id in zip(group["params"], saved["params"], strict=True)
        if is_needed_by(param) and saved_id in states
    ]
    dtypes = {value.dtype for each in ids for value in states[each].values() if _is_array(value)}
    # A rank may hold nothing of some groups, and must still decide as the others do.
    storages = {(chosen_by(group), bool(group.get("master_weights"))) for group in groups}
    if len(dtypes) > 1 or len(storages) > 1:
        for each in ids:
            states[each] = {key: _widened(key, value) for key, value in states[each].items()}


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _widened(key: str, value: Any) -> Any:
    if not _is_array(value) or value.dtype != torch.bfloat16:
        return value
    return (value.view(torch.int16) if key == "master_weight" else value).float()


def with_narrow_master(param: Tensor, saved: State) -> State:
    """An fp16 parameter's master weight is float32 too, but is not all whole numbers."""
    master = saved["master_weight"]
    if param.dtype == torch.bfloat16 and getattr(master, "dtype", None) == torch.float32:
        bits = master.to(torch.int16)
        if not master.is_meta and torch.equal(local(bits).float(), local(master)):
            return {**saved, "master_weight": viewed_as(bits, torch.bfloat16)}
    return saved
