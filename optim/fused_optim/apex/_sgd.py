from collections.abc import Iterator
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._optimizers.sgd import WithMomentumBuffer
from fused_optim._rule import Group, Rule, constant
from fused_optim._state import local
from fused_optim.apex import amp_C
from fused_optim.apex._base import ApexOptimizer, ExtrasWithMasters, States, drop_unused_counts


class FusedSGD(WithMomentumBuffer, ApexOptimizer):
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

    def _take_modes(self, saved: Group) -> Iterator[tuple[str, object, object]]:
        is_torchs = saved.pop("differentiable", None) is not None
        if is_torchs and saved.get("weight_decay") and saved.get("momentum"):
            yield "wd_after_momentum", False, self.wd_after_momentum

    def _to_apex(self, saved: Group, states: States) -> None:
        if not saved["dampening"]:  # without it, the first step is like any other
            drop_unused_counts(states)

    def _from_apex(self, group: Group, saved: Group, states: States) -> None:
        super()._from_apex(group, saved, states)
        # A partial distributed load of a checkpoint without counts leaves them at 0.
        for _, state in states:
            buffer = state.get("momentum_buffer")
            if state.get("step") == 0 and isinstance(buffer, Tensor) and local(buffer).any():
                del state["step"]
