from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._rule import BETAS, Group, Rule, Source, constant
from fused_optim.apex._base import CountingOptimizer, States, counted_rule, refuse_amsgrad


class FusedAdam(CountingOptimizer):
    """apex's `FusedAdam`: AdamW with one count for each group, and moments of at least fp32.

    Args:
        bias_correction: whether the moments are divided by `1 - beta**step`.
        adam_w_mode: if False, the decay is added to the gradient, as in `torch.optim.Adam`.
        set_grad_none: whether `zero_grad()` removes the gradients, or fills them with zeros.
        capturable: keep `lr` and `step` in tensors beside the parameters, as CUDA graphs need,
            and take over GradScaler's unscaling.
        master_weights: train 16-bit parameters in exact fp32, as the main classes do.
    """

    _modes = ("adam_w_mode",)
    _attributes = ("capturable", "_step_supports_amp_scaling")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        self.adam_w_mode = int(adam_w_mode)
        self.capturable = self._step_supports_amp_scaling = capturable
        defaults = dict(
            lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay
        )
        super().__init__(params, defaults, set_grad_none)
        self._set_options({"master_weights": bool(master_weights)})

    @staticmethod
    def _make_rule(adam_w_mode: bool) -> Rule:
        sources = {
            "decoupled_weight_decay": constant(adam_w_mode),
            "no_bias_correction": Source(lambda group: not group["bias_correction"]),
            "amsgrad": constant(False),
        }
        return counted_rule("adam", BETAS | sources)

    def _wide_keys(self, group: Group) -> Collection[str]:
        return self._rule.arrays

    def _count(self, group: Group, steps: int) -> int | Tensor:
        if not self.capturable:
            return steps
        return torch.tensor([steps], dtype=torch.int32, device=_device(group))

    def _lr(self, group: Group, lr: float | Tensor) -> float | Tensor:
        """A scheduler fills a tensor in place, so no two groups may share one."""
        if not self.capturable:
            return lr
        return torch.as_tensor(lr, dtype=torch.float32).to(_device(group), copy=True)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group["lr"] = self._lr(param_group, param_group["lr"])

    def _from_apex(self, group: Group, saved: Group, states: States) -> None:
        super()._from_apex(group, saved, states)
        saved["lr"] = self._lr(group, saved["lr"])


def _device(group: Group) -> torch.device:
    return next((param.device for param in group["params"]), torch.device("cpu"))
