from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._rule import Group, Rule, constant
from fused_optim._state import State, new_counter
from fused_optim.apex._base import ApexOptimizer, States


class FusedSGD(ApexOptimizer):
    """apex's `FusedSGD`: the update of `torch.optim.SGD`.

    Args:
        wd_after_momentum: add the decay to the finished direction, and keep it out of the buffer.
        materialize_master_grads: has no effect. Only `apex.amp` reads it.
        set_grad_none: whether `zero_grad()` removes the gradients, or fills them with zeros.
    """

    _modes = ("wd_after_momentum",)
    _attributes = ("materialize_master_grads",)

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
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        defaults = dict(
            momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )
        super().__init__(params, defaults if lr is None else {"lr": lr, **defaults}, set_grad_none)

    @staticmethod
    def _make_rule(wd_after_momentum: bool) -> Rule:
        return Rule("sgd", {"decoupled_weight_decay": constant(wd_after_momentum)})

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "lr" not in self.defaults | param_group:
            raise ValueError("FusedSGD needs lr, as an argument or in every parameter group")
        super().add_param_group(param_group)

    def _completed(self, group: Group, param: Tensor, keys: list[str], shared: State) -> State:
        state = super()._completed(group, param, keys, shared)
        # The count tells the kernel whether the buffer has yet to take its first gradient.
        state["step"] = new_counter("step", param, "momentum_buffer" not in keys)
        return state

    def _to_apex(self, saved: Group, states: States) -> None:
        for param, state in states:
            # Beyond that, the count only seeds the rounding of 16-bit values.
            if param.itemsize > 2:
                state.pop("step", None)
