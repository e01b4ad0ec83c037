"""Stepping each parameter during the backward pass, as soon as its gradient is complete."""

import functools
import gc
import sys
import traceback
from types import SimpleNamespace, TracebackType
from typing import Any, Self

import torch

from fused_optim import _options
from fused_optim._engine import FusedOptimizer

_NEED_EVERY_GRADIENT = ("max_grad_norm", "skip_nonfinite", "accumulation_steps", "ema_decay")


_BACKWARD = torch.autograd.backward.__code__
_CUSTOM_BACKWARD = torch.autograd.function.BackwardCFunction.apply.__code__


def _nested_backward_runs() -> bool:
    """In any thread, since each device's part of a backward pass has its own."""
    for top in sys._current_frames().values():
        codes = (frame.f_code for frame, _ in traceback.walk_stack(top))
        if _BACKWARD in codes and _CUSTOM_BACKWARD in codes:  # the second search goes on outwards
            return True
    return False


def _refuse(reason: str) -> RuntimeError:
    return RuntimeError(f"fused_optim: step_in_backward cannot be used {reason}")


def _check_options(group: dict[str, Any]) -> None:
    if names := _options.options_in(group).keys() & _NEED_EVERY_GRADIENT:
        raise _refuse(f"with {min(names)}, which acts on all parameters at once")


def _conflict(params: set[torch.Tensor]) -> str | None:
    """Neither DDP nor GradScaler leaves a mark on a parameter, so their objects are looked for."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()  # or they are not listed
    objects = gc.get_objects()
    if frozen:
        gc.freeze()
    for candidate in objects:
        kind = type(candidate)
        if issubclass(kind, torch.nn.parallel.DistributedDataParallel) and not params.isdisjoint(
            candidate.parameters()
        ):
            return "with DistributedDataParallel, which has not yet averaged the gradients"
        if (
            issubclass(kind, torch.amp.GradScaler)
            and getattr(candidate, "_scale", None) is not None
        ):
            return (
                "while a GradScaler is in use: gradients would be applied before they are unscaled"
            )
    return None


class BackwardHandle:
    """`remove()`, or leaving a `with` block, returns the optimizer to ordinary steps."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer, self._checked, self._checked_pass = optimizer, False, -1
        self._hooks = [
            param.register_post_accumulate_grad_hook(functools.partial(self._step, index))
            for index, group in enumerate(optimizer.param_groups)
            for param in group["params"]
            if param.requires_grad
        ]

    def _step(self, group_index: int, param: torch.Tensor) -> None:
        optimizer = self._optimizer
        if not self._checked:  # by now a wrapper or a scaler that was made later exists too
            params = {param for group in optimizer.param_groups for param in group["params"]}
            if _conflict(params):
                gc.collect()  # it may be garbage
                if reason := _conflict(params):
                    raise _refuse(reason)
            self._checked = True
        group = optimizer.param_groups[group_index]  # loading a checkpoint replaces it
        _check_options(group)
        if (backward_pass := torch._C._current_graph_task_id()) != self._checked_pass:
            if _nested_backward_runs():
                raise _refuse(
                    "in a nested backward pass, where a gradient may be only a part of the whole. "
                    "Checkpoint with use_reentrant=False"
                )
            self._checked_pass = backward_pass
        alone = {**group, "params": [param], "param_names": ()}
        try:
            with torch.no_grad():
                optimizer._step_groups(SimpleNamespace(param_groups=[alone]))
        except RuntimeError as error:
            index = next(i for i, other in enumerate(group["params"]) if other is param)
            error.add_note(
                f"In the optimizer, that is param_groups[{group_index}]['params'][{index}]."
            )
            raise
        param.grad = None
        optimizer._opt_called = True  # type: ignore[attr-defined]  # what schedulers look for

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.remove()


def step_in_backward(optimizer: FusedOptimizer) -> BackwardHandle:
    """Makes `backward()` update each parameter and free its gradient, so that the gradients are
    never all in memory at once.

    It covers the parameters that require a gradient now. `optimizer.step()` may stay in the loop:
    it steps any others, and fires the step hooks.
    """
    if not isinstance(optimizer, FusedOptimizer):
        raise TypeError(
            f"step_in_backward takes an optimizer of fused_optim, not {type(optimizer)}"
        )
    _check_options(optimizer.param_groups[0])
    return BackwardHandle(optimizer)
