from math import inf
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options, check_range
from fused_optim._rule import Rule, Source, constant


class Ftrl(FusedOptimizer):
    """FTRL-Proximal (McMahan et al., 2013, "Ad Click Prediction"), with Keras's formula and
    options.

    With `k = -learning_rate_power`, and l1, l2 and shrinkage for the three strengths:

    ```
    z += g + 2 * shrinkage * p - ((n + g**2) ** k - n**k) / lr * p
    n += g**2
    p = (clamp(z, -l1, l1) - z) / ((n**k + beta) / lr + 2 * l2)
    ```

    `weight_decay` is decoupled, and comes first. A step with an `lr` of 0 moves nothing.
    """

    _rule = Rule(
        "ftrl",
        {
            "decoupled_weight_decay": constant(True),
            "lr_power": Source("learning_rate_power"),
            "l1": Source("l1_regularization_strength"),
            "l2": Source("l2_regularization_strength"),
            "l2_shrinkage": Source("l2_shrinkage_regularization_strength"),
        },
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0,
        l2_regularization_strength: float = 0,
        l2_shrinkage_regularization_strength: float = 0,
        beta: float = 0,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        not_negative = dict(
            lr=lr,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
            weight_decay=weight_decay,
        )
        check_range(0, inf, **not_negative)
        if not learning_rate_power <= 0:
            raise ValueError(
                f"Invalid learning_rate_power: {learning_rate_power}; it must be 0 or less"
            )
        super().__init__(
            params, dict(not_negative, learning_rate_power=learning_rate_power, maximize=maximize)
        )
        self._set_options(options, fused=fused, capturable=capturable)
