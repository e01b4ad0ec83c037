from math import inf
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._optimizers.lamb import OWN_DECAY
from fused_optim._options import Options, check_range
from fused_optim._rule import Rule


class NovoGrad(FusedOptimizer):
    """NovoGrad (Ginsburg et al., 2019, "Stochastic Gradient Methods with Layer-wise Adaptive
    Moments"), with apex's formula. `n` is one number for each tensor.

    ```
    n = sqrt(beta2 * n**2 + (1 - beta2) * norm(g) ** 2)
    m = beta1 * m + (1 - beta1) * g
    p -= lr * (m / (1 - beta1**t) / (n / sqrt(1 - beta2**t) + eps) + weight_decay * p)
    ```

    Args:
        bias_correction: whether `m` and `n` are corrected as above.
        reg_inside_moment: normalise the gradient and add the decay before it enters `m`.
        grad_averaging: if False, `m` takes the whole gradient.
        norm_type: 2, or 0 for `n = beta2 * n + (1 - beta2) * max(abs(g))`.
        init_zero: start `n` at 0 and not at the first gradient's norm.
    """

    _rule = Rule("novograd", OWN_DECAY)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        bias_correction: bool = True,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_range(0, inf, lr=lr, eps=eps, weight_decay=weight_decay)
        check_range(0, 1, beta1=betas[0], beta2=betas[1])
        if norm_type not in (0, 2):
            raise ValueError(
                f"Invalid norm_type: {norm_type}; it must be 2, or 0 for the largest magnitude"
            )
        super().__init__(
            params,
            dict(
                lr=lr,
                betas=tuple(betas),
                eps=eps,
                weight_decay=weight_decay,
                bias_correction=bias_correction,
                reg_inside_moment=reg_inside_moment,
                grad_averaging=grad_averaging,
                norm_type=norm_type,
                init_zero=init_zero,
                maximize=maximize,
            ),
        )
        self._set_options(options, fused=fused, capturable=capturable)
