from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import Group, Rule
from fused_optim._state import Batch, State


class WithMomentumBuffer(FusedOptimizer):
    """Its count tells the kernel whether a buffer has yet to take its first gradient."""

    def _initial_value(self, key: str, group: Group, state: State) -> Any:
        # A buffer with no count, as torch saves it, is past its first step.
        return key == "step" and state.get("momentum_buffer") is not None

    def _completed(self, group: Group, param: Tensor, keys: list[str], batch: Batch) -> State:
        state = super()._completed(group, param, keys, batch)
        # A buffer that the user removed starts afresh.
        if "momentum_buffer" in keys and param in self.state:
            state["step"] = torch.zeros_like(state["step"])
        return state


class SGD(WithMomentumBuffer, torch.optim.SGD):
    """`torch.optim.SGD`, fused.

    With momentum, the state also has a `step`. It tells the kernel which update is the first, even
    after a skipped one, and seeds the rounding of 16-bit buffers.
    """

    _rule = Rule("sgd")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum,
            dampening,
            weight_decay,
            nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        self._set_options(options, capturable=capturable)
