"""What the functional classes share, and how they do so without inheritance in TorchScript."""

import inspect
from abc import ABC, abstractmethod
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch._jit_internal import _qualified_name, createResolutionCallbackForClassMethods
from torch.jit._recursive import _compile_and_register_class

from fused_optim import _dtypes
from fused_optim.functional._call import check_length, new_array

Class = TypeVar("Class", bound=type)


class _Scriptable(type):
    def __prepare_scriptable__(cls) -> type:
        """`torch.jit.script(cls)` calls this first. Left to itself, it would look for the names
        that the methods use in its caller's module, and not in theirs.
        """
        if cls.__bases__ == (object,):  # torch refuses a user's subclass in its own words
            names = createResolutionCallbackForClassMethods(cls)
            _compile_and_register_class(cls, names, _qualified_name(cls))
        return cls


def scriptable(cls: Class) -> Class:
    """The same class without bases: it holds the methods that it would inherit."""
    inherited = dict(inspect.getmembers(cls, inspect.isfunction))
    own = {name: value for name, value in vars(cls).items() if "abc" not in name}
    own.pop("__abstractmethods__", None)
    return cast(Class, _Scriptable(cls.__name__, (), inherited | own))


class FunctionalOptimizer(ABC):
    """TorchScript learns a class's attributes from its own `__init__`, so each calls `start`."""

    defaults: dict[str, float]
    param_group: dict[str, list[Tensor]]
    state: dict[Tensor, dict[str, Tensor]]

    @abstractmethod
    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        """What a parameter's state is before its first step."""

    @abstractmethod
    def _update(
        self, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]]
    ) -> None:
        """Calls the rule's function."""

    def step(self, gradients: list[Tensor | None]) -> None:
        """Takes one gradient for each parameter, in order. A parameter with None is left alone."""
        check_length("gradients", len(gradients), self.param_group["params"])
        self._step(self.param_group["params"], gradients)

    def step_param(self, param: Tensor, grad: Tensor | None) -> None:
        """Steps one parameter, which need not be among those that the optimizer was made with."""
        gradients: list[Tensor | None] = [grad]
        self._step([param], gradients)

    def _counted_state(self, param: Tensor, arrays: dict[str, float]) -> dict[str, Tensor]:
        """A count of 0, and arrays that start at the given values."""
        # Float32 stops counting at 2**24, which would freeze the noise of stochastic rounding.
        dtype = torch.float32 if _dtypes.wide(param) == param.dtype else torch.float64
        state = {"step": torch.zeros([], dtype=dtype, device=param.device)}
        for key, value in arrays.items():
            state[key] = new_array(param, value)
        return state

    def _step(self, candidates: list[Tensor], gradients: list[Tensor | None]) -> None:
        params: list[Tensor] = []
        grads: list[Tensor] = []
        states: list[dict[str, Tensor]] = []
        known = self.state
        new: dict[Tensor, dict[str, Tensor]] = {}
        for index, grad in enumerate(gradients):
            if grad is not None:
                param = candidates[index]
                state = known.get(param)
                if state is None:
                    state = self._new_state(param)
                    new[param] = state
                params.append(param)
                grads.append(grad)
                states.append(state)
        self._update(params, grads, states)
        known.update(new)  # only now that the step has passed its checks


def start(
    defaults: dict[str, float], params: list[Tensor], allow_empty: bool
) -> tuple[dict[str, float], dict[str, list[Tensor]], dict[Tensor, dict[str, Tensor]]]:
    """An optimizer's `defaults`, `param_group` and `state`."""
    for name, value in defaults.items():
        if not value >= 0:
            raise ValueError(f"Invalid {name}: {value}; it must be at least 0")
        if name in ["beta1", "beta2"] and value >= 1:
            raise ValueError(f"Invalid {name}: {value}; it must be below 1")
    if len(params) == 0 and not allow_empty:
        raise ValueError("optimizer got an empty parameter list")
    state: dict[Tensor, dict[str, Tensor]] = {}
    return defaults, {"params": params}, state


def column(states: list[dict[str, Tensor]], key: str, used: bool = True) -> list[Tensor]:
    unused: list[Tensor] = []
    return [state[key] for state in states] if used else unused
