from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim import _state
from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import Group, Rule
from fused_optim._state import State


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, fused."""

    _rule = Rule("adagrad")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            lr_decay,
            weight_decay,
            initial_accumulator_value,
            eps,
            foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        self._set_options(options, capturable=capturable)
        # Torch has just made the state, in the parameter's dtype and with the count on the CPU.
        # Where options add to it, the first step makes all of it instead: distributed checkpointing
        # takes any state that it finds for complete.
        starts_empty = self.defaults.keys() & {"accumulation_steps", "ema_decay", "master_weights"}
        for group in self.param_groups:
            for param in group["params"]:
                if not _state.has_kernels(group, param):
                    continue
                state = self.state.pop(param, {})
                if starts_empty:
                    continue
                if state["sum"].dtype != (dtype := self._array_dtype("sum", group, param)):
                    state["sum"] = _state.new_array("sum", param, initial_accumulator_value, dtype)
                self.state[param] = state | {"step": _state.new_counter("step", param, 0)}

    def share_memory(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if "sum" not in self.state[param]:
                    self.state[param] = self._completed(group, param, ["sum"], {})
        super().share_memory()

    def _initial_value(self, key: str, group: Group, state: State) -> Any:
        return self.defaults["initial_accumulator_value"] if key == "sum" else 0
