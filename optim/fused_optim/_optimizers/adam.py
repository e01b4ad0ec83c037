from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._optimizers.caution import WithCaution
from fused_optim._options import Options
from fused_optim._rule import BETAS, Rule, optional

_SOURCES = {**BETAS, "decoupled_weight_decay": optional("decoupled_weight_decay")}


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, fused."""

    _rule = Rule("adam", _SOURCES)
    _counts_empty_step = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        self._set_options(options)


class AdamW(WithCaution, Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, fused.

    Args:
        cautious: steps only where the momentum agrees in sign with the gradient, and that much
            further (Liang et al., 2024, "Cautious Optimizers"), as timm's `caution`.
    """

    _rule = Rule("adam", _SOURCES, variant=("cautious", "cautious_adam"))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super(Adam, self).__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        self._set_options(options, cautious=cautious)
