from math import inf, nan
from types import MappingProxyType
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._optimizers.caution import WithCaution
from fused_optim._options import Options, check_range
from fused_optim._ported import PortedOptimizer
from fused_optim._rule import BETAS, Rule, Source, optional


class ADOPT(WithCaution, PortedOptimizer):
    """ADOPT (Taniguchi et al., 2024, "Modified Adam Can Converge with Any beta2 with the Optimal
    Rate"), as timm's `Adopt`. A parameter's first update only sets `v = g**2`. After that:

    ```
    m = beta1 * m + (1 - beta1) * clamp(g / max(sqrt(v), eps), ±(step - 1) ** clip_exp)
    p -= lr * m
    v = beta2 * v + (1 - beta2) * g**2
    ```

    Args:
        clip_exp: None turns the clamp off.
        decoupled: whether the decay shrinks the weights, as in AdamW, or joins the gradient.
        corrected_weight_decay: scales decoupled decay by `lr` over the constructor's `lr`.
        cautious: steps only where `m` agrees in sign with `g`.
    """

    _rule = Rule(
        "adopt",
        {
            **BETAS,
            "decoupled_weight_decay": Source("decoupled"),
            "clip_exp": optional("clip_exp", nan),
            "corrected_weight_decay": optional("corrected_weight_decay"),
            "max_lr": optional("max_lr_snapshot", nan),
        },
        variant=("cautious", "cautious_adopt"),
    )
    _lacking = MappingProxyType({"differentiable": (False, "Use timm's class for that")})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-6,
        clip_exp: float | None = 0.333,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        *,
        cautious: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._refuse_lacking({"differentiable": differentiable})
        check_range(0, inf, lr=lr, eps=eps, weight_decay=weight_decay)
        check_range(0, 1, beta1=betas[0], beta2=betas[1])
        super().__init__(
            params,
            dict(
                lr=lr,
                betas=tuple(betas),
                eps=eps,
                clip_exp=clip_exp,
                weight_decay=weight_decay,
                decoupled=decoupled,
                corrected_weight_decay=corrected_weight_decay,
                max_lr_snapshot=float(lr),
                maximize=maximize,
            ),
        )
        self._set_options(options, cautious=cautious, fused=fused, capturable=capturable)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            group = self.defaults | param_group
            if group["corrected_weight_decay"] and not group["max_lr_snapshot"]:
                raise ValueError(
                    "corrected_weight_decay needs the peak lr, but the constructor's lr is 0"
                )
        super().add_param_group(param_group)
