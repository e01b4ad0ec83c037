from torch import Tensor

from fused_optim.functional._call import common_options, run
from fused_optim.functional._signatures import saveable


@saveable
def nadam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    mu_products: list[Tensor],
    state_steps: list[Tensor],
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    has_complex: bool = False,
    maximize: bool = False,
    stochastic_rounding: bool = True,
    *,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    weight_decay: float,
    momentum_decay: float,
    eps: float,
) -> None:
    """`torch.optim.nadam.nadam`, fused."""
    run(
        "nadam",
        params,
        grads,
        {"exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs},
        {"step": state_steps, "mu_product": mu_products},
        common_options(lr, weight_decay, maximize, decoupled_weight_decay),
        {"beta1": beta1, "beta2": beta2, "eps": eps, "momentum_decay": momentum_decay},
        differentiable,
        stochastic_rounding,
    )
