from math import inf
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._optimizers.caution import WithCaution
from fused_optim._options import Options, check_range
from fused_optim._rule import BETAS, DECOUPLED, Group, Rule
from fused_optim._state import State


class Lion(WithCaution):
    """Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms").

    ```
    p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
    m = beta2 * m + (1 - beta2) * g
    ```

    Args:
        cautious: steps only where that sign is the gradient's, as timm's `caution`.
    """

    _rule = Rule("lion", {**BETAS, **DECOUPLED}, variant=("cautious", "cautious_lion"))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        cautious: bool = False,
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
        self._set_options(options, cautious=cautious, fused=fused, capturable=capturable)

    def _adapt_loaded(self, group: Group, saved: Group, states: dict[Any, State]) -> None:
        super()._adapt_loaded(group, saved, states)
        for saved_id in saved["params"]:
            if states.get(saved_id, {}).keys() == {"exp_avg"}:  # other libraries keep no count
                states[saved_id] = {"step": 1, **states[saved_id]}
