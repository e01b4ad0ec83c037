from math import inf
from types import MappingProxyType
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim import _dtypes
from fused_optim._options import Options, check_range
from fused_optim._ported import PortedOptimizer
from fused_optim._rule import DECOUPLED, THREE_BETAS, Group, Rule, optional
from fused_optim._state import State

# Bitsandbytes saves its arrays under this key.
_NESTED = "__bnb_optimizer_quant_state__"


class AdEMAMix(PortedOptimizer):
    """AdEMAMix (Pagliardini et al., 2024, "The AdEMAMix Optimizer: Better, Faster, Older"), as
    bitsandbytes' in 32 bits. With AdamW's `m` and `v`, free of their bias:

    ```
    slow = beta3 * slow + (1 - beta3) * g
    p = p * (1 - lr * weight_decay) - lr * (m + alpha * slow) / (sqrt(v) + eps)
    ```

    Bitsandbytes stacks `m` and `slow` as "state1", which could not be sharded like the parameter.
    Here they are "exp_avg" and "exp_avg_slow", and its "state2" is "exp_avg_sq".

    Args:
        t_alpha: the updates over which `alpha` rises from 0.
        t_beta3: the updates over which the half-life of `slow` rises from that of `m`.
        min_8bit_size: has no effect.
    """

    _rule = Rule(
        "ademamix",
        {
            **THREE_BETAS,
            **DECOUPLED,
            "t_alpha": optional("t_alpha"),
            "t_beta3": optional("t_beta3"),
        },
    )
    _lacking = MappingProxyType(
        {
            "optim_bits": (32, 'Use state_dtype="int8"'),
            "is_paged": (False, "Use offload=True"),
        }
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._refuse_lacking({"optim_bits": optim_bits, "is_paged": is_paged})
        if len(betas) != 3:
            raise ValueError(f"AdEMAMix takes three betas, but got {betas}")
        check_range(0, inf, lr=lr, eps=eps, weight_decay=weight_decay, alpha=alpha)
        check_range(0, inf, t_alpha=t_alpha or 0, t_beta3=t_beta3 or 0)
        check_range(0, 1, beta1=betas[0], beta2=betas[1], beta3=betas[2])
        if t_beta3 and not (betas[0] and betas[2]):
            raise ValueError("t_beta3 needs beta1 and beta3 above 0, which have half-lives")
        super().__init__(
            params,
            dict(
                lr=lr,
                betas=tuple(betas),
                alpha=alpha,
                t_alpha=t_alpha,
                t_beta3=t_beta3,
                eps=eps,
                weight_decay=weight_decay,
                maximize=maximize,
            ),
        )
        self._set_options(options, fused=fused, capturable=capturable)

    def _imported(self, group: Group, param: Tensor, state: State) -> State:
        if "state1" not in (theirs := {**state, **state.get(_NESTED, {})}):
            return state
        if not theirs["state1"].is_floating_point() or theirs["state1"].shape[:1] != (2,):
            raise ValueError(
                "fused_optim: this checkpoint is not from bitsandbytes' AdEMAMix with "
                "optim_bits=32, the only one that can be loaded. Nothing was changed."
            )
        fast, slow = (each.clone() for each in theirs["state1"])
        square = theirs["state2"]
        return {"step": theirs["step"], "exp_avg": fast, "exp_avg_slow": slow, "exp_avg_sq": square}

    def _exported(self, group: Group, param: Tensor, state: State) -> State:
        fast, slow, square = (
            state[key].to(_dtypes.wide(param)).contiguous()
            for key in ("exp_avg", "exp_avg_slow", "exp_avg_sq")
        )
        return {"step": int(state["step"]), "state1": torch.stack([fast, slow]), "state2": square}
