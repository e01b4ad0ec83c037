from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import BETAS, Group, Rule, Source, constant
from fused_optim._state import asks_for_state


def _skips_zeros(group: Group) -> bool:
    """Read once for each group in each step, which makes it the place to refuse dense gradients."""
    if any(param.grad is not None and not param.grad.is_sparse for param in group["params"]):
        if asks_for_state(group):
            return True
        raise RuntimeError(
            "SparseAdam does not support dense gradients, please consider Adam instead"
        )
    return bool((group.get("accumulation_steps") or 1) > 1)


class SparseAdam(FusedOptimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, fused: only the rows in the gradient are read and written."""

    _rule = Rule(
        "sparse_adam", {**BETAS, "weight_decay": constant(0), "skips_zeros": Source(_skips_zeros)}
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, maximize)
        self._set_options(options, fused=fused, capturable=capturable)

    def _convert_saved(self, checkpoint: dict[str, Any]) -> None:
        """Its `step` counts are ints, as torch's are."""
        checkpoint["state"] = {
            key: {**state, "step": int(state["step"])}
            if isinstance(state, dict) and "step" in state
            else state
            for key, state in checkpoint["state"].items()
        }
