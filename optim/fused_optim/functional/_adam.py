from torch import Tensor

from fused_optim.functional._base import FunctionalOptimizer, column, scriptable, start
from fused_optim.functional._call import common_options, run
from fused_optim.functional._signatures import saveable, with_defaults


@saveable
def adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    decoupled_weight_decay: bool = False,
    stochastic_rounding: bool = True,
    *,
    amsgrad: bool,
    beta1: float | Tensor,
    beta2: float | Tensor,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """`torch.optim.adam.adam`, fused."""
    arrays = {"exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    if amsgrad:
        arrays["max_exp_avg_sq"] = max_exp_avg_sqs
    common = common_options(lr, weight_decay, maximize, decoupled_weight_decay)
    common["beta1"] = beta1
    common["beta2"] = beta2
    run(
        "adam",
        params,
        grads,
        arrays,
        {"step": state_steps},
        common,
        {"eps": eps, "amsgrad": float(amsgrad)},
        differentiable,
        stochastic_rounding,
        grad_scale,
        found_inf,
    )


@saveable
def adamw(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    stochastic_rounding: bool = True,
    *,
    amsgrad: bool,
    beta1: float | Tensor,
    beta2: float | Tensor,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """`torch.optim.adamw.adamw`, fused."""
    adam(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs,
        state_steps,
        differentiable=differentiable,
        grad_scale=grad_scale,
        found_inf=found_inf,
        decoupled_weight_decay=True,
        amsgrad=amsgrad,
        beta1=beta1,
        beta2=beta2,
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=maximize,
        stochastic_rounding=stochastic_rounding,
    )


@scriptable
class FunctionalAdam(FunctionalOptimizer):
    """`torch.optim.Adam`'s update, for gradients that are passed to `step`."""

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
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
        self.amsgrad = amsgrad
        self.maximize = maximize
        self.stochastic_rounding = stochastic_rounding
        self.decoupled_weight_decay = self._decouples_decay()

    def _decouples_decay(self) -> bool:
        return False

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        arrays = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
        if self.amsgrad:
            arrays["max_exp_avg_sq"] = 0.0
        return self._counted_state(param, arrays)

    def _update(
        self, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]]
    ) -> None:
        adam(
            params,
            grads,
            column(states, "exp_avg"),
            column(states, "exp_avg_sq"),
            column(states, "max_exp_avg_sq", self.amsgrad),
            column(states, "step"),
            beta1=self.defaults["beta1"],
            beta2=self.defaults["beta2"],
            lr=self.defaults["lr"],
            weight_decay=self.defaults["weight_decay"],
            eps=self.defaults["eps"],
            amsgrad=self.amsgrad,
            maximize=self.maximize,
            stochastic_rounding=self.stochastic_rounding,
            decoupled_weight_decay=self.decoupled_weight_decay,
        )


@scriptable
class FunctionalAdamW(FunctionalAdam):
    """`torch.optim.AdamW`'s update, for gradients that are passed to `step`."""

    __init__ = with_defaults(FunctionalAdam.__init__, weight_decay=1e-2)

    def _decouples_decay(self) -> bool:
        return True
