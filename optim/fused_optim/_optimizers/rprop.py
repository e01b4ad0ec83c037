from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import Rule, Source, constant


class Rprop(FusedOptimizer, torch.optim.Rprop):
    """`torch.optim.Rprop`, fused."""

    _rule = Rule(
        "rprop",
        {
            "weight_decay": constant(0),
            "eta_minus": Source("etas", 0),
            "eta_plus": Source("etas", 1),
            "step_size_min": Source("step_sizes", 0),
            "step_size_max": Source("step_sizes", 1),
            "starts_at_lr": constant(True),
        },
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            etas,
            step_sizes,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )
        self._set_options(options, fused=fused)
