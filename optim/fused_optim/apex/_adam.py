from collections.abc import Iterator
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._rule import BETAS, Group, Rule, Source, constant
from fused_optim.apex import amp_C
from fused_optim.apex._base import CountingOptimizer, Extras, counted_rule, refuse_amsgrad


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
    _has_wide_state = True
    multi_tensor_adam = staticmethod(amp_C.multi_tensor_adam)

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
        **extras: Unpack[Extras],
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        self.adam_w_mode = int(adam_w_mode)
        self.capturable = self._step_supports_amp_scaling = capturable
        defaults = dict(
            lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay
        )
        masters = {"master_weights": True} if master_weights else {}
        super().__init__(params, defaults, set_grad_none, {**extras, **masters})

    @staticmethod
    def _make_rule(adam_w_mode: bool) -> Rule:
        sources = {
            "decoupled_weight_decay": constant(adam_w_mode),
            "no_bias_correction": Source(lambda group: not group["bias_correction"]),
            "amsgrad": constant(False),
        }
        return counted_rule("adam", BETAS | sources)

    def _keeps_tensors(self) -> bool:
        return self.capturable

    def _take_modes(self, saved: Group) -> Iterator[tuple[str, object, object]]:
        decoupled = saved.pop("decoupled_weight_decay", None)
        if decoupled is not None and saved.get("weight_decay") and "bias_correction" not in saved:
            yield "adam_w_mode", decoupled, self.adam_w_mode
