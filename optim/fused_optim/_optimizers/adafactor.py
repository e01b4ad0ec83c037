from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import Group, Rule, Source, constant


class Adafactor(FusedOptimizer, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, fused."""

    _rule = Rule(
        "adafactor",
        {
            "weight_decay": constant(0),
            "decay": Source("weight_decay"),
            "eps1": Source("eps", 0, fallback=-1),
            "eps2": Source("eps", 1),
        },
    )
    _takes_complex = False
    _counts_empty_step = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, beta2_decay, eps, d, weight_decay, foreach=foreach, maximize=maximize
        )
        self._set_options(options, fused=fused, capturable=capturable)

    def _array_dtype(self, key: str, group: Group, param: Tensor) -> torch.dtype:
        if not all(placement.is_replicate() for placement in getattr(param, "placements", ())):
            raise RuntimeError(
                "fused_optim: Adafactor cannot step a sharded parameter, since its means over rows "
                "and columns would span ranks. Nothing was changed."
            )
        return super()._array_dtype(key, group, param)
