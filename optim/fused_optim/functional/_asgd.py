from torch import Tensor

from fused_optim.functional._call import common_options, run
from fused_optim.functional._signatures import saveable


@saveable
def asgd(
    params: list[Tensor],
    grads: list[Tensor],
    axs: list[Tensor],
    mus: list[Tensor],
    etas: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    stochastic_rounding: bool = True,
    *,
    lambd: float,
    lr: float | Tensor,
    t0: float,
    alpha: float,
    weight_decay: float,
) -> None:
    """`torch.optim.asgd.asgd`, fused."""
    run(
        "asgd",
        params,
        grads,
        {"ax": axs},
        {"step": state_steps, "eta": etas, "mu": mus},
        common_options(lr, weight_decay, maximize),
        {"lambd": lambd, "alpha": alpha, "t0": t0},
        differentiable,
        stochastic_rounding,
    )
