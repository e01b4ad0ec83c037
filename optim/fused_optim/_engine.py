"""The base of every optimizer class. A step is one native call: Python runs only to make state."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, overload

import torch
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.compiler import is_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fused_optim import _dtypes, _fallback
from fused_optim._checkpoint import WithCheckpoints
from fused_optim._rule import Group
from fused_optim._weights import WithWeights


class FusedOptimizer(WithWeights, WithCheckpoints):
    """A subclass names its `_rule`, and calls `_set_options` at the end of its `__init__`.

    This class steps. Options, state, checkpoints and other forms of the weights each have a base.
    """

    # Whether torch has wrapped a subclass's own `step`, which then fires the hooks.
    _step_is_wrapped: ClassVar[bool] = False

    _grad_norm: torch.Tensor | None = None

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Performs one step, after calling `closure` if there is one, and returns its loss."""
        if is_compiling():
            return _opaque_step(self, *args, **kwargs)
        # Torch's wrapper costs more than a small step, so it runs only if it has work to do.
        observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        )
        if observed and not self._step_is_wrapped:
            return _observed_step(self, *args, **kwargs)
        return self._step(*args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]

    def _patch_step_function(self) -> None:
        if not getattr(type(self).step, "hooked", False):
            type(self)._step_is_wrapped = True
        super()._patch_step_function()

    def _step(self, closure: Callable[[], float] | None = None) -> float | None:
        if self._averages_in_place:
            raise RuntimeError(
                "fused_optim: step() inside ema_weights() would be undone on leaving it"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_groups(self)
        return loss

    def _step_groups(self, holder: Any) -> None:
        """Steps `holder.param_groups`: the optimizer's own, or a part of them."""
        if needs := self._rule.binding.step(holder, self.state, False):
            self._step_with_help(holder, *needs)

    def _step_with_help(
        self,
        holder: Any,
        missing: list[tuple[Group, torch.Tensor, list[str]]],
        foreign: list[tuple[Group, torch.Tensor]],
        norm_device: torch.device | None,
    ) -> None:
        """New state is installed only after the step has passed its checks."""
        step_foreign = (
            _fallback.torch_step(self, foreign, self._own_options(foreign[0][0]))
            if foreign
            else None
        )
        with torch.inference_mode(False):
            shared = self._shared_counts() if missing else {}
            completed = {
                param: self._completed(group, param, keys, shared) for group, param, keys in missing
            }
            if norm_device is not None:
                self._refuse_partial_norm()  # a checkpoint may have brought the option
                self._grad_norm = torch.zeros((), dtype=torch.float64, device=norm_device)
        if self._rule.binding.step(holder, {**self.state, **completed}, True):
            raise RuntimeError("fused_optim: another thread changed the optimizer during step()")
        for param, state in completed.items():
            self.state[param].update(state)
        if step_foreign:
            step_foreign()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if is_compiling() or profiler._is_profiler_enabled:
            super().zero_grad(set_to_none)
        elif set_to_none:
            for group in self.param_groups:
                for param in group["params"]:
                    param.grad = None
        else:
            grads = [
                grad
                for group in self.param_groups
                for param in group["params"]
                if (grad := param.grad) is not None
            ]
            if any(grad.requires_grad or type(grad) is not torch.Tensor for grad in grads):
                super().zero_grad(set_to_none)
            elif grads:
                torch._foreach_zero_(grads)

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The gradients' norm before clipping, at the last step that was not only accumulating.

        None until a step has run with `max_grad_norm` or `skip_nonfinite`.
        """
        if self._grad_norm is None:
            return None
        first = next(param for group in self.param_groups for param in group["params"])
        return self._grad_norm.to(_dtypes.wide(first).to_real(), copy=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_grad_norm": self._grad_norm}


def _step(optimizer: FusedOptimizer, *args: Any, **kwargs: Any) -> float | None:
    return optimizer._step(*args, **kwargs)


_observed_step = torch.optim.Optimizer.profile_hook_step(_step)
_opaque_step = _disable_dynamo(FusedOptimizer.step)
FusedOptimizer.step.__signature__ = inspect.signature(FusedOptimizer._step)  # type: ignore[attr-defined]
