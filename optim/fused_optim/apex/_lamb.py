from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._optimizers.lamb import OWN_DECAY
from fused_optim._rule import Rule, constant
from fused_optim.apex._base import CountingOptimizer, counted_rule, refuse_amsgrad


class FusedLAMB(CountingOptimizer):
    """apex's `FusedLAMB`: `fused_optim.LAMB`, which describes the options, with one count for
    each group. `set_grad_none` says whether `zero_grad()` removes the gradients or zeroes them.
    """

    _modes = ("adam_w_mode", "use_nvlamb")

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
        super().__init__(params, defaults, set_grad_none)

    @staticmethod
    def _make_rule(adam_w_mode: bool, use_nvlamb: bool) -> Rule:
        modes = {"adam_w_mode": constant(adam_w_mode), "use_nvlamb": constant(use_nvlamb)}
        return counted_rule("lamb", OWN_DECAY | modes, norm_eps=constant(0))
