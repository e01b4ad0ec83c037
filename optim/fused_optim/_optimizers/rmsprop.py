from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import Rule, optional


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, fused.

    With `eps_inside_sqrt=True` the gradient is divided by `sqrt(v + eps)`, as in Keras and
    TensorFlow, and not by `sqrt(v) + eps`.
    """

    _rule = Rule("rmsprop", {"eps_inside_sqrt": optional("eps_inside_sqrt")})
    _own_keys = ("eps_inside_sqrt",)
    _counts_empty_step = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        eps_inside_sqrt: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            alpha,
            eps,
            weight_decay,
            momentum,
            centered,
            capturable,
            foreach,
            maximize,
            differentiable,
        )
        self._set_options(options, eps_inside_sqrt=eps_inside_sqrt, fused=fused)
