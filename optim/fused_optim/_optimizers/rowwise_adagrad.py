from math import inf
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options, check_range
from fused_optim._rule import Group, Rule, Source, constant


class RowwiseAdagrad(FusedOptimizer):
    """Adagrad with one sum for each row, in FBGEMM's form, for embedding tables.

    ```
    sum += mean(g**2) over the row
    row = row * (1 - lr * weight_decay) - lr * g / (sqrt(sum) + eps)
    ```

    A row runs along the last dimension, and each element of a vector is one. A row whose gradient
    is absent or zero stands still, decay included, so a sparse step touches only its own rows.
    """

    _rule = Rule("rowwise_adagrad", {"weight_decay": constant(0), "decay": Source("weight_decay")})
    _takes_complex = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-8,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        numbers = dict(
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
        )
        check_range(0, inf, **numbers)
        super().__init__(params, {**numbers, "maximize": maximize})
        self._set_options(options, fused=fused, capturable=capturable)

    def _array_dtype(self, key: str, group: Group, param: Tensor) -> torch.dtype:
        last = param.dim() - 1
        if last > 0 and any(
            not each.is_replicate() and getattr(each, "dim", last) == last
            for each in getattr(param, "placements", ())
        ):
            raise RuntimeError(
                "fused_optim: RowwiseAdagrad cannot step a parameter whose rows are split between "
                "ranks. Shard it along its first dimension. Nothing was changed."
            )
        return super()._array_dtype(key, group, param)
