from collections.abc import Collection

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._rule import Group, Rule, constant
from fused_optim.apex._base import ApexOptimizer, States


class FusedAdagrad(ApexOptimizer):
    """apex's `FusedAdagrad`. Its only state is `sum`.

    ```
    sum += g**2
    p -= lr * g / (sqrt(sum) + eps)
    ```

    Args:
        set_grad_none: whether `zero_grad()` removes the gradients, or fills them with zeros.
        adagrad_w_mode: subtract `lr * weight_decay * p`, and do not add the decay to `g`.
    """

    _modes = ("adagrad_w_mode",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        self.adagrad_w_mode = int(adagrad_w_mode)
        super().__init__(params, dict(lr=lr, eps=eps, weight_decay=weight_decay), set_grad_none)

    @staticmethod
    def _make_rule(adagrad_w_mode: bool) -> Rule:
        sources = {
            "decoupled_weight_decay": constant(adagrad_w_mode),
            "given_step": constant(1),
            "lr_decay": constant(0),
        }
        return Rule("adagrad", sources, added=frozenset({"step"}))

    def _wide_keys(self, group: Group) -> Collection[str]:
        return self._rule.arrays  # there is no count to seed the rounding of a 16-bit sum

    def _from_apex(self, group: Group, saved: Group, states: States) -> None:
        super()._from_apex(group, saved, states)
        for _, state in states:
            state.pop("step", None)
