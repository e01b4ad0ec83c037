from collections.abc import Iterator
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._rule import Group, Rule, Source, constant
from fused_optim.apex import amp_C
from fused_optim.apex._base import ApexOptimizer, ExtrasWithMasters, States, drop_unused_counts


class FusedAdagrad(ApexOptimizer):
    """apex's `FusedAdagrad`.

    ```
    sum += g**2
    p -= lr * g / (sqrt(sum) + eps)
    ```

    Args:
        set_grad_none: whether `zero_grad()` removes the gradients, or fills them with zeros.
        adagrad_w_mode: subtract `lr * weight_decay * p`, and do not add the decay to `g`.
    """

    _modes = ("adagrad_w_mode",)
    _has_wide_state = True
    multi_tensor_adagrad = staticmethod(amp_C.multi_tensor_adagrad)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        **extras: Unpack[ExtrasWithMasters],
    ) -> None:
        self.adagrad_w_mode = int(adagrad_w_mode)
        super().__init__(
            params, dict(lr=lr, eps=eps, weight_decay=weight_decay), set_grad_none, extras
        )

    @staticmethod
    def _make_rule(adagrad_w_mode: bool) -> Rule:
        sources = {
            "decoupled_weight_decay": constant(adagrad_w_mode),
            "lr_decay": constant(0),
            # A count only seeds rounding. The engine keeps one for a 16-bit parameter anyway.
            "uncounted": Source(lambda group: not group.get("state_dtype")),
        }
        return Rule("adagrad", sources, added=frozenset({"step"}))

    def _take_modes(self, saved: Group) -> Iterator[tuple[str, object, object]]:
        is_torchs = saved.pop("differentiable", None) is not None
        if is_torchs and saved.get("weight_decay"):
            yield "adagrad_w_mode", False, self.adagrad_w_mode

    def _to_apex(self, saved: Group, states: States) -> None:
        drop_unused_counts(states)
