from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import BETAS, Group, Rule, optional
from fused_optim._state import State


class NAdam(FusedOptimizer, torch.optim.NAdam):
    """`torch.optim.NAdam`, fused."""

    _rule = Rule("nadam", {**BETAS, "decoupled_weight_decay": optional("decoupled_weight_decay")})
    _counts_empty_step = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            momentum_decay,
            decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )
        self._set_options(options, fused=fused)

    def _count_empty_step(self, group: Group, state: State) -> None:
        super()._count_empty_step(group, state)
        if "mu_product" in state:
            state["mu_product"] *= group["betas"][0] * (1 - 0.5 * 0.96 ** group["momentum_decay"])
