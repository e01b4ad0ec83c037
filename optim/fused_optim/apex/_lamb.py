from collections.abc import Iterator
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._optimizers.lamb import OWN_DECAY
from fused_optim._rule import Group, Rule, constant
from fused_optim.apex import amp_C
from fused_optim.apex._base import (
    CountingOptimizer,
    ExtrasWithMasters,
    counted_rule,
    refuse_amsgrad,
)


class FusedLAMB(CountingOptimizer):
    """apex's `FusedLAMB`: `fused_optim.LAMB`, which describes the options, with one count for
    each group. `set_grad_none` says whether `zero_grad()` removes the gradients or zeroes them.
    """

    _modes = ("adam_w_mode", "use_nvlamb")
    multi_tensor_l2norm = staticmethod(amp_C.multi_tensor_l2norm)
    multi_tensor_lamb = staticmethod(amp_C.multi_tensor_lamb)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        **extras: Unpack[ExtrasWithMasters],
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        self.adam_w_mode = int(adam_w_mode)
        self.use_nvlamb = use_nvlamb
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            max_grad_norm=max_grad_norm,
        )
        super().__init__(params, defaults, set_grad_none, extras)

    @staticmethod
    def _make_rule(adam_w_mode: bool, use_nvlamb: bool) -> Rule:
        modes = {"adam_w_mode": constant(adam_w_mode), "use_nvlamb": constant(use_nvlamb)}
        return counted_rule("lamb", OWN_DECAY | modes, norm_eps=constant(0))

    def _take_modes(self, saved: Group) -> Iterator[tuple[str, object, object]]:
        modes = {key: saved.pop(key) for key in self._modes if key in saved}
        key = "adam_w_mode" if saved.get("weight_decay") else "use_nvlamb"
        if key in modes:
            yield key, modes[key], getattr(self, key)


class FusedMixedPrecisionLamb(FusedLAMB):
    """apex's `FusedMixedPrecisionLamb`: `FusedLAMB` with `lr` and `step` in tensors beside the
    parameters. It takes over GradScaler's unscaling, so that no step waits for a GPU.

    Args:
        step: the count to start from.
        reduced_precision_dtype: `torch.float16` or `torch.bfloat16` gives 16-bit parameters master
            weights and fp32 moments.
    """

    _attributes = ("reduced_precision_dtype", "_first_count", "_step_supports_amp_scaling")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
        **extras: Unpack[ExtrasWithMasters],
    ) -> None:
        if reduced_precision_dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(
                "reduced_precision_dtype must be torch.float16, torch.bfloat16 or None, "
                f"but is {reduced_precision_dtype!r}"
            )
        if not (isinstance(step, int) and step >= 0):
            raise ValueError(f"step must be a whole number of at least 0, but is {step!r}")
        if reduced_precision_dtype is not None:
            extras.setdefault("master_weights", True)
        self.reduced_precision_dtype, self._first_count = reduced_precision_dtype, step
        self._step_supports_amp_scaling = True
        super().__init__(
            params,
            lr,
            bias_correction,
            betas,
            eps,
            weight_decay,
            amsgrad,
            adam_w_mode,
            grad_averaging,
            max_grad_norm=max_grad_norm,
            use_nvlamb=use_nvlamb,
            **extras,
        )

    def _keeps_tensors(self) -> bool:
        return True

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            param_group.setdefault("step", self._first_count)
        super().add_param_group(param_group)
