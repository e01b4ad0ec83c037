from torch import Tensor

from fused_optim.functional._base import FunctionalOptimizer, column, scriptable, start
from fused_optim.functional._call import common_options, run
from fused_optim.functional._signatures import saveable


@saveable
def adadelta(
    params: list[Tensor],
    grads: list[Tensor],
    square_avgs: list[Tensor],
    acc_deltas: list[Tensor],
    state_steps: list[Tensor],
    capturable: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    has_complex: bool = False,
    stochastic_rounding: bool = True,
    *,
    lr: float | Tensor,
    rho: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None:
    """`torch.optim.adadelta.adadelta`, fused."""
    run(
        "adadelta",
        params,
        grads,
        {"square_avg": square_avgs, "acc_delta": acc_deltas},
        {"step": state_steps},
        common_options(lr, weight_decay, maximize),
        {"rho": rho, "eps": eps},
        differentiable,
        stochastic_rounding,
    )


@scriptable
class FunctionalAdadelta(FunctionalOptimizer):
    """`torch.optim.Adadelta`'s update, for gradients that are passed to `step`."""

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool = False,
        maximize: bool = False,
        _allow_empty_param_list: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        self.defaults, self.param_group, self.state = start(
            defaults, params, _allow_empty_param_list
        )
        self.maximize = maximize
        self.stochastic_rounding = stochastic_rounding

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        return self._counted_state(param, {"square_avg": 0.0, "acc_delta": 0.0})

    def _update(
        self, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]]
    ) -> None:
        adadelta(
            params,
            grads,
            column(states, "square_avg"),
            column(states, "acc_delta"),
            column(states, "step"),
            lr=self.defaults["lr"],
            rho=self.defaults["rho"],
            eps=self.defaults["eps"],
            weight_decay=self.defaults["weight_decay"],
            maximize=self.maximize,
            stochastic_rounding=self.stochastic_rounding,
        )
