"""The base of every optimizer class: a step is one native call, and Python runs only to make state."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, overload

import torch
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.compiler import is_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fused_optim import _checkpoint, _fallback, _formats, _options, _state
from fused_optim._rule import Group, Rule
from fused_optim._state import State


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its `_rule`, and calls `_set_options` at the end of its `__init__`."""

    _rule: ClassVar[Rule]
    # Group keys that torch's namesake lacks, beyond the shared options.
    _own_keys: ClassVar[tuple[str, ...]] = ()
    # Whether torch has wrapped a subclass's own `step`, which then fires the hooks.
    _step_is_wrapped: ClassVar[bool] = False

    _grad_norm: torch.Tensor | None = None
    _averages_in_place = False
    _has_options = False
    _inside_zero = False

    def _initial_value(self, key: str, group: Group, state: State) -> Any:
        """What a new state entry holds."""
        return 0

    def _array_dtype(self, key: str, group: Group, param: torch.Tensor) -> torch.dtype:
        """What a state array is stored in, when it is made and when it is loaded."""
        chosen = group.get("state_dtype") or (
            torch.float32 if group.get("master_weights") else None
        )
        if chosen == torch.int8 and _state.is_dtensor(param):
            raise RuntimeError(
                "fused_optim: state_dtype=torch.int8 cannot be used with DTensor parameters, since its blocks could not be resharded. Use torch.bfloat16."
            )
        if chosen == torch.int8 and key in self._fine_keys(group):
            chosen = torch.bfloat16
        if key in _state.WEIGHT_ARRAYS and group.get("master_weights"):
            chosen = torch.float32
        return _state.array_dtype(key, param, chosen)

    def _fine_keys(self, group: Group) -> Collection[str]:
        """States for which int8 is too coarse. They take bf16 instead."""
        return ()

    def _set_options(self, options: Mapping[str, Any], **own: Any) -> None:
        """Only what is turned on enters the groups, so a plain optimizer has torch's exactly."""
        if unknown := options.keys() - _options.NAMES:
            raise TypeError(
                f"{type(self).__name__}.__init__() got an unexpected keyword argument '{min(unknown)}'"
            )
        chosen = _options.options_in(options) | {key: value for key, value in own.items() if value}
        for group in self.param_groups:
            group.update(chosen | group)
        self.defaults.update(chosen | _options.common_options(self.param_groups))
        self._inside_zero = _options.called_by_zero()
        self._refuse_partial_norm()
        if self.defaults.get("fused") and self.defaults.get("differentiable"):
            raise RuntimeError("`fused` does not support `differentiable`")
        self._apply_defaults()

    def _refuse_partial_norm(self) -> None:
        for name in ("max_grad_norm", "skip_nonfinite") if self._inside_zero else ():
            if self.param_groups[0].get(name):
                raise ValueError(
                    f"{name} cannot be used inside ZeroRedundancyOptimizer, where each rank's optimizer sees only some of the gradients. Set it to None, and call fused_optim.clip_grad_norm_ before step()."
                )

    def _apply_defaults(self) -> None:
        self._has_options = True
        # Only on request: trainers treat an optimizer with this flag differently.
        if self.defaults.get("fused"):
            self._step_supports_amp_scaling = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._has_options and isinstance(param_group, dict):
            in_use = _options.options_in(self.param_groups[0])
            _options.common_options([self.param_groups[0], in_use | param_group])
            param_group.update(in_use | param_group)
        super().add_param_group(param_group)

    # Stepping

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

    def _own_options(self, group: Group) -> dict[str, Any]:
        return _options.options_in(group) | {
            key: group[key] for key in self._own_keys if group.get(key)
        }

    def _shared_counts(self) -> State:
        """Where a parameter that joins late takes up the optimizer-wide counts."""
        states = [state for state in self.state.values() if isinstance(state, dict)]
        return {
            key: next((state[key] for state in states if key in state), 0)
            for key in _state.SHARED_COUNTERS
        }

    def _completed(
        self, group: Group, param: torch.Tensor, keys: list[str], shared: State
    ) -> State:
        """A copy of a parameter's state in which `keys` are usable."""
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "fused_optim: run one step before capturing a CUDA graph, or every replay would reset the state"
            )
        old = self.state.get(param, {})
        if problem := old and _state.find_problem(self._rule, param, old):
            name = next(
                _state.parameter_name(each, g, i)
                for g, each in enumerate(self.param_groups)
                for i, other in enumerate(each["params"])
                if other is param
            )
            raise RuntimeError(f"fused_optim: {name}: {problem}. Nothing was changed.")
        state = dict(old)
        # Torch's loader expects the rule's counters in any state that is not empty.
        for key in dict.fromkeys(
            [*(key for key in self._rule.required_counters if key not in old), *keys]
        ):
            if (value := old.get(key)) is None:
                value = shared[key] if key in shared else self._initial_value(key, group, old)
            if key in self._rule.counters:
                state[key] = _state.new_counter(key, param, value)
            else:
                state[key] = _state.new_array(
                    key, param, float(value), self._array_dtype(key, group, param)
                )
        return state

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

    # Stages

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The gradients' norm before clipping, at the last step that was not only accumulating.

        None until a step has run with `max_grad_norm` or `skip_nonfinite`.
        """
        if self._grad_norm is None:
            return None
        first = next(param for group in self.param_groups for param in group["params"])
        return self._grad_norm.to(
            torch.promote_types(first.dtype.to_real(), torch.float32), copy=True
        )

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Puts the moving averages into the parameters, and the weights back on leaving."""
        if self.param_groups[0].get("ema_decay") is None:
            raise RuntimeError("fused_optim: ema_weights() needs an optimizer made with ema_decay")
        params = [
            param
            for group in self.param_groups
            for param in group["params"]
            if "ema" in self.state.get(param, ())
        ]
        weights = [param.detach().clone() for param in params]
        outer, self._averages_in_place = self._averages_in_place, True
        try:
            _copy(params, [self.state[param]["ema"] for param in params])
            yield
        finally:
            _copy(params, weights)
            self._averages_in_place = outer

    def master_weight(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of a parameter in at least fp32, with the bits that `master_weights` keeps."""
        if (
            param.itemsize == 2
            and (stored := self.state.get(param, {}).get("master_weight")) is not None
        ):
            weight = torch.empty_like(param, dtype=torch.float32)
            _state.local(weight).copy_(
                _formats.master_of(_state.local(param), _state.local(stored))
            )
            return weight
        return param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)

    # Saving and loading

    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint that torch's class can continue from, whatever options are in use.

        It leaves out what torch has no place for: averages, an open accumulation window, and the
        extra bits of master weights.
        """
        return _checkpoint.for_torch(self.param_groups, self.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but state keeps its precision, and options that it lacks keep their values."""

        def prepare(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            return _checkpoint.prepared(
                self._rule, self.param_groups, self._own_keys, self._array_dtype, checkpoint
            )

        with self.register_load_state_dict_pre_hook(prepare):  # after the user's hooks
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_grad_norm": self._grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _checkpoint.unseal(state["state"])
        super().__setstate__(state)
        self._apply_defaults()


def _copy(params: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    with torch.no_grad():
        for param, value in zip(params, values, strict=True):
            param.copy_(value)
    if any(map(_state.is_dtensor, params)):
        importlib.import_module("fused_optim._distributed").drop_gathered_weights()


def _step(optimizer: FusedOptimizer, *args: Any, **kwargs: Any) -> float | None:
    return optimizer._step(*args, **kwargs)


_observed_step = torch.optim.Optimizer.profile_hook_step(_step)
_opaque_step = _disable_dynamo(FusedOptimizer.step)
FusedOptimizer.step.__signature__ = inspect.signature(FusedOptimizer._step)  # type: ignore[attr-defined]
