"""Refuses to accumulate gradients that DDP or FSDP1 has not averaged.

Under `no_sync()` they leave a rank's own gradient in `.grad`, for a later pass to add to. A step
with `accumulation_steps` would move it into the rank's own accumulator, where nothing averages it.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fused_optim import _sightings

# An attribute of a wrapper: whether its last training pass was averaged, or None to ask DDP.
_AVERAGED = "_fused_optim_averaged"

_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def _note_forward(wrapper: Any, arguments: Any) -> None:
    """DDP's own record serves until an evaluation overwrites it. FSDP1 keeps none."""
    is_ddp = isinstance(wrapper, DistributedDataParallel)
    if torch.is_grad_enabled():
        setattr(wrapper, _AVERAGED, None if is_ddp else wrapper._sync_gradients)
    else:
        setattr(wrapper, _AVERAGED, _was_averaged(wrapper))


def _was_averaged(wrapper: Any) -> bool:
    noted: bool | None = vars(wrapper).get(_AVERAGED)
    return vars(wrapper).get("require_forward_param_sync", True) if noted is None else noted


def _watch(wrapper: torch.nn.Module) -> None:
    wrapper.register_forward_pre_hook(_note_forward)
    _watched.add(wrapper)


@functools.cache
def start_watching() -> None:
    if dist.is_initialized():  # or there are none yet
        for wrapper in _sightings.ddp_wrappers() + _sightings.fsdp_wrappers():
            _watch(wrapper)
    _sightings.wrapper_listeners.append(_watch)


def refuse_unaveraged(optimizer: torch.optim.Optimizer) -> None:
    for wrapper in _watched or ():
        if _was_averaged(wrapper) or wrapper.process_group.size() == 1:
            continue
        held = set(wrapper.parameters())
        for group in optimizer.param_groups:
            if (group.get("accumulation_steps") or 1) > 1 and any(
                param.grad is not None and param in held for param in group["params"]
            ):
                raise RuntimeError(
                    "fused_optim: accumulation_steps cannot be used with no_sync(), since each "
                    "rank would accumulate its own gradients and the replicas would drift apart. "
                    "Remove no_sync(); or keep it, remove accumulation_steps, and call step() "
                    "only after the pass that synchronises. Nothing was changed."
                )
