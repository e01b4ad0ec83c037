from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim import _state
from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options, options_in
from fused_optim._rule import Group, Rule
from fused_optim._state import State

_ADD_STATE = ("accumulation_steps", "ema_decay", "master_weights")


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
        missing: _state.Missing = []
        for group in self.param_groups:
            for param in group["params"]:
                if _state.has_kernels(group, param):
                    self.state.pop(param, None)
                    missing.append((group, param, ["sum"]))
        if all(options_in(group).keys().isdisjoint(_ADD_STATE) for group in self.param_groups):
            self._make_sums(missing)

    def _make_sums(self, missing: _state.Missing) -> None:
        self._check_ranks(missing)
        self.state.update(self._completed_states(missing))

    def _drop_unused_state(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state.get(param, {})
                if state.keys() - self._rule.scales.keys() == {"step", "sum"}:
                    del self.state[param]
                    new = self._completed(group, param, ["sum"], _state.Batch({}, {}))
                    sums = _state.local(state["sum"])
                    if (
                        state["step"]
                        or (sums.is_cpu and sums.is_shared())
                        or not all(
                            torch.equal(_state.local(value), _state.local(new.get(key, value)))
                            for key, value in state.items()
                            if key != "step"
                        )
                    ):
                        self.state[param] = state

    def share_memory(self) -> None:
        self._make_sums(
            [
                (group, param, ["sum"])
                for group in self.param_groups
                for param in group["params"]
                if "sum" not in self.state.get(param, ())
            ]
        )
        super().share_memory()

    def _initial_value(self, key: str, group: Group, state: State) -> Any:
        # As in torch, a group's own value is not read.
        return self.defaults["initial_accumulator_value"] if key == "sum" else 0
