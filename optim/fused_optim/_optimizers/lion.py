from math import inf
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options, check_range
from fused_optim._rule import BETAS, Rule, constant


class Lion(FusedOptimizer):
    """Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms").

    ```
    p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
    m = beta2 * m + (1 - beta2) * g
    ```
    """

    _rule = Rule("lion", {**BETAS, "decoupled_weight_decay": constant(True)})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_range(0, inf, lr=lr, weight_decay=weight_decay)
        check_range(0, 1, beta1=betas[0], beta2=betas[1])
        super().__init__(
            params, dict(lr=lr, betas=tuple(betas), weight_decay=weight_decay, maximize=maximize)
        )
        self._set_options(options, fused=fused, capturable=capturable)
