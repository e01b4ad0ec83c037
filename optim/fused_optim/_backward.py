"""Stepping each parameter during the backward pass, as soon as its gradient is complete."""

import functools
import gc
import math
import sys
import threading
import traceback
import weakref
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward
from torch.nn.utils import clip_grad

from fused_optim import _options, _placement, _sightings
from fused_optim._engine import FusedOptimizer
from fused_optim._rule import Group

_NEED_EVERY_GRADIENT = ("max_grad_norm", "skip_nonfinite", "accumulation_steps", "ema_decay")

_STARTS_PASS = _engine_run_backward.__code__
# A device's own thread has no frame for the outer pass, only one for the node that it runs.
_INSIDE_PASS = {_STARTS_PASS} | {
    method.__code__ for name, method in vars(BackwardCFunction).items() if name.startswith("apply")
}


def _refuse(reason: str) -> RuntimeError:
    return RuntimeError(f"fused_optim: step_in_backward cannot be used {reason}")


def _nested_backward_runs() -> bool:
    """Autograd does not say. Any thread counts, since each device's part of a pass has its own."""
    for top in sys._current_frames().values():
        codes = (frame.f_code for frame, _ in traceback.walk_stack(top))
        if _STARTS_PASS in codes and not _INSIDE_PASS.isdisjoint(codes):  # it goes on outwards
            return True
    return False


def _check_options(optimizer: FusedOptimizer, group: Group) -> None:
    if (member := optimizer._member_of(group))._rule.sums_over_all:
        raise _refuse(f"with {type(member).__name__}, whose step depends on every gradient")
    if names := _options.options_in(group).keys() & _NEED_EVERY_GRADIENT:
        raise _refuse(f"with {min(names)}, which acts on all parameters at once")


class _Updates:
    """What backward passes have done to one optimizer since its last `step()`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # each device has its own autograd thread
        self._latest_pass = -1
        self._forget()

    def _forget(self) -> None:
        self.params: set[Tensor] = set()
        self._in_latest_pass: set[Tensor] = set()
        self._passes, self._repeated = 0, False

    def apply(self, optimizer: FusedOptimizer, group: Group, param: Tensor, task: int) -> None:
        # A pipeline schedule has FSDP2 run the hooks after its passes, where `task` is always -1.
        begins = task > self._latest_pass or not self.params or param in self._in_latest_pass
        with torch.no_grad():
            optimizer._step_part(group, [param], begins)
        if begins:
            self._latest_pass, self._in_latest_pass = task, set()
            self._passes += 1
        self._repeated |= param in self.params
        self._in_latest_pass.add(param)
        self.params.add(param)

    def are_past(self) -> bool:
        """Whether an ordinary backward pass has come since."""
        return any(param.grad is not None for param in self.params)

    def end_step(self, optimizer: FusedOptimizer) -> None:
        """Runs in `step()`, which shows how many passes the loop means for one update."""
        passes, repeated, past = self._passes, self._repeated, self.are_past()
        self._forget()
        if past:
            optimizer._step_is_begun = False
        elif repeated or (passes > 1 and optimizer._count_step()):
            raise _refuse(
                f"with gradient accumulation: {passes} backward passes ran for this step(), and "
                "each of them has updated the weights. Run one pass for each step()"
            )


_updates: weakref.WeakKeyDictionary[FusedOptimizer, _Updates] = weakref.WeakKeyDictionary()
_live_handles: weakref.WeakSet["BackwardHandle"] = weakref.WeakSet()


def refuse_stepped_in_backward(params: list[Tensor]) -> None:
    """For code that is about to clip gradients: raises if a pass has applied and freed them."""
    with_grads = len([param for param in params if param.grad is not None])
    # A compiler could not trace the rest, so it gets there only if all gradients are gone.
    if with_grads == len(params) or (with_grads and torch.compiler.is_compiling()):
        return
    if pending := [each for each in _updates.values() if each.params and not each.are_past()]:
        wanted = set(params)
        if any(not wanted.isdisjoint(each.params) for each in pending):
            raise _refuse(
                "with clip_grad_norm_: the backward pass has already applied the gradients and "
                "freed them. Turn that clipping off, as by a Trainer's max_grad_norm=0, and clip "
                "with the optimizer's max_grad_value; or take ordinary steps"
            )


def _checked_for_clipping(parameters: Any, max_norm: float) -> list[Tensor]:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if max_norm != math.inf:  # which only asks for the norm
        refuse_stepped_in_backward(params)
    return params


@functools.cache
def _guard_torchs_clipping() -> None:
    """It would find no gradients, and pass in silence. Torch offers no hook, but however
    `clip_grad_norm_` was imported, it looks this function up at each call."""
    clip = clip_grad._clip_grads_with_norm_

    @functools.wraps(clip)
    def guarded(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> None:
        clip(_checked_for_clipping(parameters, max_norm), max_norm, *args, **kwargs)

    clip_grad._clip_grads_with_norm_ = torch.nn.utils.clip_grads_with_norm_ = guarded


@functools.cache
def _guard_accelerates_clipping(accelerator: Any) -> None:
    """Hugging Face's Trainer clips by this, which does not call torch if there are no gradients."""
    clip = accelerator.clip_grad_norm_

    @functools.wraps(clip)
    def guarded(self: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        return clip(self, _checked_for_clipping(parameters, max_norm), max_norm, *args, **kwargs)

    accelerator.clip_grad_norm_ = guarded


class BackwardHandle:
    """`remove()`, or leaving a `with` block, returns the optimizer to ordinary steps."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer = optimizer
        self._places = self._find_places()
        self._check_not_flattened()
        self._checked_pass: int | None = None
        self._unrelated: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        if optimizer not in _updates:
            _updates[optimizer] = _Updates()
            optimizer._step_checks += (_updates[optimizer].end_step,)
        self._updates = _updates[optimizer]
        self._hooks = [
            param.register_post_accumulate_grad_hook(self._step)
            for param in self._places
            if param.requires_grad
        ]
        _live_handles.add(self)

    def _find_places(self) -> dict[Tensor, tuple[int, int]]:
        return {
            param: (group_index, index)
            for group_index, group in enumerate(self._optimizer.param_groups)
            for index, param in enumerate(group["params"])
        }

    def _group_of(self, param: Tensor) -> Group | None:
        """Groups may have been replaced, reordered or edited since the last pass."""
        groups = self._optimizer.param_groups
        group_index, index = self._places.get(param, (len(groups), 0))
        there = (
            groups[group_index]["params"][index : index + 1] if group_index < len(groups) else ()
        )
        if not any(other is param for other in there):
            self._places = self._find_places()
        return groups[self._places[param][0]] if param in self._places else None

    def _check_not_flattened(self) -> None:
        if any(map(_placement.is_flattened, self._places)):
            raise _refuse(
                "with FullyShardedDataParallel, which reduces a gradient only after its hooks have "
                "run. Use fully_shard, or take ordinary steps"
            )

    def _conflict(self) -> str | None:
        for wrapper in _sightings.ddp_wrappers():
            if wrapper in self._unrelated:
                continue
            if not self._places.keys().isdisjoint(wrapper.parameters()):
                return "with DistributedDataParallel, which has not yet averaged the gradients"
            self._unrelated.add(wrapper)
        if _sightings.any_scaler_in_use():
            return (
                "while a GradScaler is in use: gradients would be applied before they are unscaled"
            )
        return None

    def _check_pass(self) -> None:
        _guard_torchs_clipping()
        if accelerate := sys.modules.get("accelerate.accelerator"):
            _guard_accelerates_clipping(accelerate.Accelerator)
        for group in self._optimizer.param_groups:
            _check_options(self._optimizer, group)
        if self._conflict():
            gc.collect()  # it may be garbage
            if reason := self._conflict():
                raise _refuse(reason)
        if _nested_backward_runs():
            raise _refuse(
                "in a nested backward pass, where a gradient may be only a part of the whole. "
                "Checkpoint with use_reentrant=False"
            )

    def _step(self, param: Tensor) -> None:
        with self._updates.lock:
            if param.grad is None or (group := self._group_of(param)) is None:
                return  # another handle has stepped it, or it has left the optimizer
            if (task := torch._C._current_graph_task_id()) != self._checked_pass or task < 0:
                self._check_pass()
                self._checked_pass = task
            try:
                self._updates.apply(self._optimizer, group, param, task)
            except RuntimeError as error:
                place = "param_groups[{}]['params'][{}]".format(*self._places[param])
                error.add_note(f"In the optimizer, that is {place}.")
                raise
            param.grad = None
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers look for it

    def remove(self) -> None:
        _live_handles.discard(self)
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


@_sightings.wrapper_listeners.append
def _check_handles(wrapper: torch.nn.Module) -> None:
    """Once FSDP1 has flattened a parameter its hook never runs, and so could not object."""
    for handle in _live_handles:
        if not handle._places.keys().isdisjoint(_placement.flattened_by(wrapper)):
            handle._check_not_flattened()


def step_in_backward(optimizer: FusedOptimizer) -> BackwardHandle:
    """Makes `backward()` update each parameter and free its gradient, so that the gradients are
    never all in memory at once.

    It covers the parameters that require a gradient now. `optimizer.step()` may stay in the loop:
    it steps any others, and fires the step hooks.
    """
    inner: Any = getattr(optimizer, "optimizer", optimizer)  # of a trainer's wrapper
    if not isinstance(inner, FusedOptimizer):
        raise TypeError(
            f"step_in_backward takes an optimizer of fused_optim, not {type(optimizer)}"
        )
    for group in inner.param_groups:
        _check_options(inner, group)
    return BackwardHandle(inner._unwrapped())
