from torch import Tensor

from fused_optim.functional._base import FunctionalOptimizer, column, scriptable, start
from fused_optim.functional._call import common_options, run
from fused_optim.functional._signatures import saveable


@saveable
def adamax(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_infs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    stochastic_rounding: bool = True,
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    weight_decay: float,
) -> None:
    """`torch.optim.adamax.adamax`, fused."""
    run(
        "adamax",
        params,
        grads,
        {"exp_avg": exp_avgs, "exp_inf": exp_infs},
        {"step": state_steps},
        common_options(lr, weight_decay, maximize),
        {"beta1": beta1, "beta2": beta2, "eps": eps},
        differentiable,
        stochastic_rounding,
    )


@scriptable
class FunctionalAdamax(FunctionalOptimizer):
    """`torch.optim.Adamax`'s update, for gradients that are passed to `step`."""

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        foreach: bool = False,
        maximize: bool = False,
        _allow_empty_param_list: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "beta1": betas[0],
            "beta2": betas[1],
            "weight_decay": weight_decay,
        }
        self.defaults, self.param_group, self.state = start(
            defaults, params, _allow_empty_param_list
        )
        self.maximize = maximize
        self.stochastic_rounding = stochastic_rounding

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        return self._counted_state(param, {"exp_avg": 0.0, "exp_inf": 0.0})

    def _update(
        self, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]]
    ) -> None:
        adamax(
            params,
            grads,
            column(states, "exp_avg"),
            column(states, "exp_inf"),
            column(states, "step"),
            eps=self.defaults["eps"],
            beta1=self.defaults["beta1"],
            beta2=self.defaults["beta2"],
            lr=self.defaults["lr"],
            weight_decay=self.defaults["weight_decay"],
            maximize=self.maximize,
            stochastic_rounding=self.stochastic_rounding,
        )
