from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import Group, Rule, Source, constant

_ADJUSTMENTS = {None: 0, "original": 0, "match_rms_adamw": 1, "spectral_unclamped": 2}


def _adjustment(group: Group) -> int:
    if len(group["ns_coefficients"]) != 3:
        raise ValueError("Coefficients must be a tuple of exactly 3 values")
    if (name := group["adjust_lr_fn"]) not in _ADJUSTMENTS:
        raise ValueError(f"Adjust learning rate function {name} is not supported")
    return _ADJUSTMENTS[name]


class Muon(FusedOptimizer, torch.optim.Muon):
    """`torch.optim.Muon`, fused.

    Matrices of equal shape are orthogonalised together. The state also has a `step`, which seeds
    the rounding of 16-bit buffers.
    """

    _rule = Rule(
        "muon",
        {
            "decoupled_weight_decay": constant(True),
            "maximize": constant(False),
            "a": Source("ns_coefficients", 0),
            "b": Source("ns_coefficients", 1),
            "c": Source("ns_coefficients", 2),
            "adjust_lr": Source(_adjustment),
            "lr_scale": constant(1),
        },
        added=frozenset({"step"}),
    )
    _takes_complex = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            weight_decay,
            momentum,
            nesterov,
            ns_coefficients,
            eps,
            ns_steps,
            adjust_lr_fn,
        )
        self._set_options(options, fused=fused, capturable=capturable)
