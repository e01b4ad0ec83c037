"""Knows the DDP and FSDP1 wrappers and the GradScalers of this process.

They decide what a gradient means, but leave no trace of themselves on a parameter or an optimizer.
So each is noted once, as it is made. No step and no forward pass pays for that.
"""

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

# Each is called with every wrapper that is made from now on, before its `__init__` has ended.
wrapper_listeners: list[Callable[[Module], None]] = []

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()


def _wrapper_types() -> tuple[type, ...]:
    """Without importing FSDP, which takes a second."""
    fsdp = sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel")
    return (
        DistributedDataParallel,
        getattr(fsdp, "FullyShardedDataParallel", DistributedDataParallel),
    )


@register_module_module_registration_hook
def _note_wrapper(parent: Module, name: str, child: Module) -> None:
    if name in ("module", "_fsdp_wrapped_module") and isinstance(parent, _wrapper_types()):
        _wrappers.add(parent)
        for listener in wrapper_listeners:
            listener(parent)


def _noting(method: Callable[..., None]) -> Any:
    @functools.wraps(method)
    def noting(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        method(scaler, *args, **kwargs)
        _scalers.add(scaler)

    return noting


# Torch offers no hook. This cannot wait until it is needed: `gc.freeze()` hides earlier scalers.
GradScaler.__init__ = _noting(GradScaler.__init__)  # type: ignore[method-assign]
GradScaler.__setstate__ = _noting(GradScaler.__setstate__)  # type: ignore[method-assign]


@functools.cache
def _note_earlier_ones() -> None:
    """Only the collector knows those that are older than the import of this package."""
    wrapper_types = _wrapper_types()
    for each in gc.get_objects():
        if issubclass(type(each), wrapper_types):
            _wrappers.add(each)
        elif issubclass(type(each), GradScaler):
            _scalers.add(each)


def ddp_wrappers() -> list[Any]:
    _note_earlier_ones()
    return [each for each in _wrappers if "require_forward_param_sync" in vars(each)]


def fsdp_wrappers() -> list[Any]:
    _note_earlier_ones()
    return [each for each in _wrappers if not isinstance(each, DistributedDataParallel)]


def any_scaler_in_use() -> bool:
    _note_earlier_ones()
    return any(vars(each).get("_scale") is not None for each in _scalers)
