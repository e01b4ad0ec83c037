from collections.abc import Iterator
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._rule import Group, Rule, constant
from fused_optim._state import State
from fused_optim.apex import amp_C
from fused_optim.apex._base import ApexOptimizer, ExtrasWithMasters, States, drop_unused_counts


class FusedSGD(ApexOptimizer):
    """apex's `FusedSGD`: the update of `torch.optim.SGD`.

    Args:
        wd_after_momentum: add the decay to the finished direction, and keep it out of the buffer.
        materialize_master_grads: has no effect. Only `apex.amp` reads it.
        set_grad_none: whether `zero_grad()` removes the gradients, or fills them with zeros.
    """

    _modes = ("wd_after_momentum",)
    _attributes = ("materialize_master_grads",)
    multi_tensor_sgd = staticmethod(amp_C.multi_tensor_sgd)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        **extras: Unpack[ExtrasWithMasters],
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        defaults = dict(
            momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )
        super().__init__(
            params, defaults if lr is None else {"lr": lr, **defaults}, set_grad_none, extras
        )

    @staticmethod
    def _make_rule(wd_after_momentum: bool) -> Rule:
        return Rule("sgd", {"decoupled_weight_decay": constant(wd_after_momentum)})

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "lr" not in self.defaults | param_group:
            raise ValueError("FusedSGD needs lr, as an argument or in every parameter group")
        super().add_param_group(param_group)

    # The count tells the kernel whether the buffer has yet to take its first gradient.

    def _initial_value(self, key: str, group: Group, state: State) -> bool:
        return key == "step" and state.get("momentum_buffer") is not None

    def _completed(self, group: Group, param: Tensor, keys: list[str], shared: State) -> State:
        state = super()._completed(group, param, keys, shared)
        if "momentum_buffer" in keys:
            state["step"] = torch.zeros_like(state["step"])
        return state

    def _take_modes(self, saved: Group) -> Iterator[tuple[str, object, object]]:
        is_torchs = saved.pop("differentiable", None) is not None
        if is_torchs and saved.get("weight_decay") and saved.get("momentum"):
            yield "wd_after_momentum", False, self.wd_after_momentum

    def _has_only_counts(self, group: Group) -> bool:
        return not group["momentum"]

    def _to_apex(self, saved: Group, states: States) -> None:
        if not saved["dampening"]:  # without it, the first step is like any other
            drop_unused_counts(states)
