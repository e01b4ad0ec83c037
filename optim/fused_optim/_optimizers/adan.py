from math import inf
from types import MappingProxyType
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._optimizers.caution import WithCaution
from fused_optim._options import Options, check_range
from fused_optim._ported import PortedOptimizer
from fused_optim._rule import DECOUPLED, THREE_BETAS, Group, Rule
from fused_optim._state import State

_AVERAGES = ("exp_avg", "exp_avg_sq", "exp_avg_diff")


class Adan(WithCaution, PortedOptimizer):
    """Adan (Xie et al., 2022, "Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep
    Models"), as timm's. With `c` the change of the gradient, and each average free of its bias:

    ```
    m, d, n = averages of g, c and (g + beta2 * c)**2, by beta1, beta2 and beta3
    p = (p - lr * (m + beta2 * d) / (sqrt(n) + eps)) / (1 + lr * weight_decay)
    ```

    Args:
        no_prox: multiplies by `1 - lr * weight_decay` before the step, in place of that division.
        cautious: uses `m` only where it agrees in sign with `g`.
    """

    _rule = Rule("adan", {**THREE_BETAS, **DECOUPLED}, variant=("cautious", "cautious_adan"))
    _exported_keys = MappingProxyType({"foreach": None})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        no_prox: bool = False,
        cautious: bool = False,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if len(betas) != 3:
            raise ValueError(f"Adan takes three betas, but got {betas}")
        check_range(0, inf, lr=lr, eps=eps, weight_decay=weight_decay)
        check_range(0, 1, beta1=betas[0], beta2=betas[1], beta3=betas[2])
        super().__init__(
            params,
            dict(
                lr=lr,
                betas=tuple(betas),
                eps=eps,
                weight_decay=weight_decay,
                no_prox=no_prox,
                maximize=maximize,
            ),
        )
        self._set_options(options, cautious=cautious, fused=fused, capturable=capturable)

    def restart_opt(self) -> None:
        """Forgets the three averages, and starts the count again."""
        self._wait_for_state()
        for group in self.param_groups:
            group["step"] *= 0
            for param in group["params"]:
                state = self.state.get(param, {})
                for key in state.keys() & _AVERAGES:
                    state[key].zero_()

    def _imported(self, group: Group, param: Tensor, state: State) -> State:
        if "neg_pre_grad" in state:
            return {"step": max(group["step"], 1), **state}
        # After timm's restart_opt(), a parameter that has had no gradient has only zeros.
        return {} if state.keys() == set(_AVERAGES) else state
