"""The base of every optimizer class. A step is one native call: Python runs only to make state."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, overload

import torch
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.compiler import is_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fused_optim import _dtypes, _fallback, _state
from fused_optim._checkpoint import WithCheckpoints
from fused_optim._foresight import Foresight, has_products
from fused_optim._rule import COPY_OF, COUNTED, Group, Rule, step_groups
from fused_optim._weights import WithWeights
from fused_optim._window import WithWindow

# A change that must happen if and only if an update does. It must run no Python code, so that
# Ctrl-C cannot come between them: `functools.partial` of `dict.update` or `Tensor.add_`, say.
Commit = Callable[[], object]


class FusedOptimizer(WithWeights, WithWindow, WithCheckpoints):
    """A subclass names its `_rule`, and calls `_set_options` at the end of its `__init__`.

    This class steps. Options, state, checkpoints and other forms of the weights each have a base.
    Every update goes through `_step_groups`, which is all or nothing.
    """

    # Whether torch has wrapped a subclass's own `step`, which then fires the hooks.
    _step_is_wrapped: ClassVar[bool] = False

    _grad_norm: torch.Tensor | None
    # Whether `_step_part` has begun a step, and counted it, which `step()` has yet to end.
    _step_is_begun: bool
    _foresight: Foresight

    def _fresh_attributes(self) -> dict[str, Any]:
        return super()._fresh_attributes() | {
            "_grad_norm": None,
            "_step_is_begun": False,
            "_foresight": Foresight(),
        }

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
        return self._step(*args, **kwargs) if args or kwargs else self._step()

    step.hooked = True  # type: ignore[attr-defined]

    def _patch_step_function(self) -> None:
        if not getattr(type(self).step, "hooked", False):
            type(self)._step_is_wrapped = True
        super()._patch_step_function()

    def _rules_for(self, groups: list[Group]) -> Rule | list[Rule]:
        """`_member_of`, in the form that the native call takes."""
        return self._rule

    def _count_step(self) -> Sequence[Commit]:
        """For a class that keeps counts in its groups: what advances them all by one step.

        It is done together with the step's first update. The later ones of a step in parts see
        groups with the key `COUNTED`. The step that only makes state is not counted.
        """
        return ()

    def _step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for check in self._step_checks:
            check(self)
        if self._step_is_begun:
            rest = self._holder_of(self.param_groups, {COUNTED: True})
            self._step_groups(rest, [partial(setattr, self, "_step_is_begun", False)])
        else:
            self._step_groups(self, self._count_step())
        return loss

    def _step_part(self, group: Group, params: list[torch.Tensor], begins_step: bool) -> None:
        """Steps some of a group's parameters. The parts from one that `begins_step` up to the next
        such, with a `step()` for the other parameters if there is one, count as one step."""
        self = self._unwrapped()
        part = {"params": params, "param_names": ()}
        if begins_step:
            begin = partial(setattr, self, "_step_is_begun", True)
            holder = self._holder_of([group], part)
            # The other groups' carried options advance now too.
            holder.param_groups += [
                other | {"params": [], "param_names": (), COPY_OF: other}
                for other in self.param_groups
                if other is not group and self._member_of(other)._rule.carried
            ]
            self._step_groups(holder, [*self._count_step(), begin])
        else:
            self._step_groups(self._holder_of([group], {**part, COUNTED: True}))

    def _holder_of(self, groups: list[Group], changes: Group) -> SimpleNamespace:
        """Stands in for the optimizer in the native call, with changed copies of `groups`."""
        copies = [{COPY_OF: group} | group | changes for group in groups]
        return SimpleNamespace(**vars(self) | {"param_groups": copies})

    def _step_groups(self, holder: Any, commits: Sequence[Commit] = ()) -> None:
        """Steps `holder.param_groups`: the optimizer's own, or copies of a part of them."""
        if self._averages_in_place:
            raise RuntimeError(
                "fused_optim: step() inside ema_weights() would be undone on leaving it"
            )
        groups = holder.param_groups
        length = groups[0].get("accumulation_steps") if groups else None
        if (length or self._may_have_window) and self._must_close_window(groups, length):
            holder = self._holder_of(groups, {"accumulation_steps": 2})  # so this call is its last
        rules = self._rules_for(holder.param_groups)
        if length and length > 1 and has_products(rules):
            with self._foresight.call(holder, self.state, length):
                if needs := step_groups(rules, holder, self.state, False, commits):
                    self._step_with_help(holder, commits, *needs)
        elif needs := step_groups(rules, holder, self.state, False, commits):
            self._step_with_help(holder, commits, *needs)
        if self._loans:
            self._wait_for_state()

    def _step_with_help(
        self,
        holder: Any,
        commits: Sequence[Commit],
        missing: _state.Missing,
        foreign: list[tuple[Group, torch.Tensor]],
        norm_device: torch.device | None,
    ) -> None:
        """New state is installed together with the update, if that passes its checks."""
        torch_steps = _fallback.torch_steps(self, foreign) if foreign else ()
        if missing or norm_device is not None:
            self._check_ranks(missing)
        completed = self._completed_states(missing)
        if holder is self and not self.state and all(map(_state.asks_for_state, self.param_groups)):
            for group, param, _ in missing:
                self._member_of(group)._count_empty_step(group, completed[param])
            self.state.update(completed)
        else:
            if norm_device is not None:
                with torch.inference_mode(False):
                    norm = torch.zeros((), dtype=torch.float64, device=norm_device)
                self._grad_norm = holder._grad_norm = norm
            rules = self._rules_for(holder.param_groups)
            commits = [*self._installing(completed), *commits]
            if step_groups(rules, holder, self._with(completed, holder), True, commits):
                raise RuntimeError(
                    "fused_optim: another thread changed the optimizer during step()"
                )
        for torch_step in torch_steps:
            torch_step()

    def _with(self, completed: dict[torch.Tensor, _state.State], holder: Any) -> dict[Any, Any]:
        """The state of the holder's parameters alone, so that a step in parts takes linear time."""
        if not self.state:
            return completed
        params = (param for group in holder.param_groups for param in group["params"])
        return {param: self.state[param] for param in params if param in self.state} | completed

    def _installing(self, completed: dict[torch.Tensor, _state.State]) -> list[Commit]:
        """Whoever holds a parameter's state dict already sees the new entries too."""
        if not self.state:
            return [partial(self.state.update, completed)]
        new = {param: state for param, state in completed.items() if param not in self.state}
        return [
            partial(self.state.update, new),
            *(
                partial(self.state[p].update, state)
                for p, state in completed.items()
                if p not in new
            ),
        ]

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
        params = (param for group in self.param_groups for param in group["params"])
        first = next(params, torch.empty(0))  # ZeRO may leave a rank none
        return self._grad_norm.to(_dtypes.wide(first).to_real(), copy=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_grad_norm": self._grad_norm}


def _step(optimizer: FusedOptimizer, *args: Any, **kwargs: Any) -> float | None:
    return optimizer._step(*args, **kwargs)


_observed_step = torch.optim.Optimizer.profile_hook_step(_step)
_opaque_step = _disable_dynamo(FusedOptimizer.step)
FusedOptimizer.step.__signature__ = inspect.signature(FusedOptimizer._step)  # type: ignore[attr-defined]
