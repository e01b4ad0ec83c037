from math import inf
from types import MappingProxyType
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options, check_range
from fused_optim._rule import BETAS, Rule, Source, constant

# The decay is part of the rule's direction, and not a stage before it.
OWN_DECAY = {**BETAS, "weight_decay": constant(0), "decay": Source("weight_decay")}


class LAMB(FusedOptimizer):
    """LAMB (You et al., 2020, "Large Batch Optimization for Deep Learning"), with apex's formula.

    ```
    g /= max(1, norm of all gradients / max_grad_norm)
    u = Adam's direction + weight_decay * p
    p -= lr * norm(p) / norm(u) * u
    ```

    Args:
        bias_correction: whether Adam's moments are corrected.
        adam_w_mode: if False, the decay is added to the gradient and not to `u`.
        grad_averaging: if False, the first moment takes the whole gradient, not `1 - beta1` of it.
        use_nvlamb: use the ratio of norms even in groups that have no weight decay.
        max_grad_norm: 1 by default, as in apex. None turns clipping off, and saves a pass.
    """

    _rule = Rule("lamb", OWN_DECAY, stages={"norm_eps": constant(0)})
    _usual_options = MappingProxyType({"max_grad_norm": 1.0})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        use_nvlamb: bool = False,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_range(0, inf, lr=lr, eps=eps, weight_decay=weight_decay)
        check_range(0, 1, beta1=betas[0], beta2=betas[1])
        super().__init__(
            params,
            dict(
                lr=lr,
                betas=tuple(betas),
                eps=eps,
                weight_decay=weight_decay,
                bias_correction=bias_correction,
                adam_w_mode=adam_w_mode,
                grad_averaging=grad_averaging,
                use_nvlamb=use_nvlamb,
                maximize=maximize,
            ),
        )
        self._set_options(options, fused=fused, capturable=capturable)
