from torch import Tensor

from fused_optim.functional._base import FunctionalOptimizer, column, scriptable, start
from fused_optim.functional._call import common_options, run
from fused_optim.functional._signatures import saveable


@saveable
def adagrad(
    params: list[Tensor],
    grads: list[Tensor],
    state_sums: list[Tensor],
    state_steps: list[Tensor],
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_sparse_grad: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    has_complex: bool = False,
    stochastic_rounding: bool = True,
    *,
    lr: float | Tensor,
    weight_decay: float,
    lr_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """`torch.optim.adagrad.adagrad`, fused."""
    run(
        "adagrad",
        params,
        grads,
        {"sum": state_sums},
        {"step": state_steps},
        common_options(lr, weight_decay, maximize),
        {"lr_decay": lr_decay, "eps": eps},
        differentiable,
        stochastic_rounding,
        grad_scale,
        found_inf,
    )


@scriptable
class FunctionalAdagrad(FunctionalOptimizer):
    """`torch.optim.Adagrad`'s update, for gradients that are passed to `step`.

    As in torch's functional class, state is made at once, and the two `warmup` arguments and
    `coalesce_grad` have no effect.
    """

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        warmup_lr_multiplier: float = 1.0,
        warmup_num_iters: float = 0.0,
        eps: float = 1e-10,
        coalesce_grad: bool = True,
        foreach: bool = False,
        fused: bool = False,
        maximize: bool = False,
        _allow_empty_param_list: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "warmup_lr_multiplier": warmup_lr_multiplier,
            "warmup_num_iters": warmup_num_iters,
        }
        self.defaults, self.param_group, self.state = start(
            defaults, params, _allow_empty_param_list
        )
        self.maximize = maximize
        self.stochastic_rounding = stochastic_rounding
        for param in params:
            self.state[param] = self._new_state(param)

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        return self._counted_state(param, {"sum": self.defaults["initial_accumulator_value"]})

    def _update(
        self, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]]
    ) -> None:
        adagrad(
            params,
            grads,
            column(states, "sum"),
            column(states, "step"),
            lr=self.defaults["lr"],
            weight_decay=self.defaults["weight_decay"],
            lr_decay=self.defaults["lr_decay"],
            eps=self.defaults["eps"],
            maximize=self.maximize,
            stochastic_rounding=self.stochastic_rounding,
        )
