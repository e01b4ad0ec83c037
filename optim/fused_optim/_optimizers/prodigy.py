from math import inf
from types import MappingProxyType
from typing import Unpack

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._options import Options, check_range
from fused_optim._ported import PortedOptimizer
from fused_optim._rule import BETAS, Group, Rule, Source, optional
from fused_optim._state import State

_FLAT_IN_PRODIGYOPT = ("s", "p0")


class Prodigy(PortedOptimizer):
    """Prodigy (Mishchenko and Defazio, 2024, "An Expeditiously Adaptive Parameter-Free Learner"),
    as prodigyopt's: AdamW with the rate `d * lr`, where `d` is learnt. Leave `lr` at 1.

    ```
    r = beta3 * r + d**2 * lr * sum(g * (p0 - p))
    s = beta3 * s + d**2 * lr * g
    d = max(d, d_coef * r / sum(abs(s)))
    ```

    The sums span all groups and ranks, and every group shows the result as "d". Groups may differ
    in `lr`, which scales their steps; one with an `lr` of 0 stands still.

    Args:
        beta3: by default the root of beta2.
        decouple: whether the decay shrinks the weights, as in AdamW, or joins the gradient.
        use_bias_correction: whether Adam's moments are corrected.
        safeguard_warmup: leaves `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0: what `d` starts as.
        growth_rate: the most that `d` is multiplied by in one step.
        fsdp_in_use: every rank has another part of the model. It sets `norm_group` to all ranks.
    """

    _rule = Rule(
        "prodigy",
        {**BETAS, "beta3": optional("beta3", -1), "decoupled_weight_decay": Source("decouple")},
    )
    _lacking = MappingProxyType(
        {"slice_p": (1, 'To save memory, use state_dtype="bfloat16" or "int8"')}
    )
    _exported_keys = MappingProxyType({"fsdp_in_use": False, "slice_p": 1})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._refuse_lacking({"slice_p": slice_p})
        check_range(0, inf, lr=lr, weight_decay=weight_decay)
        check_range(0, 1, beta1=betas[0], beta2=betas[1], beta3=beta3 or 0)
        for name, value in dict(d0=d0, eps=eps, d_coef=d_coef, growth_rate=growth_rate).items():
            if not value > 0:
                raise ValueError(f"Invalid {name}: {value}; it must be above 0")
        if fsdp_in_use and options.get("norm_group") is None:
            if not dist.is_initialized():
                raise ValueError("fsdp_in_use needs torch.distributed.init_process_group() first")
            options["norm_group"] = dist.group.WORLD
        super().__init__(
            params,
            dict(
                lr=lr,
                betas=tuple(betas),
                beta3=beta3,
                eps=eps,
                weight_decay=weight_decay,
                decouple=decouple,
                use_bias_correction=use_bias_correction,
                safeguard_warmup=safeguard_warmup,
                d0=d0,
                d_coef=d_coef,
                growth_rate=growth_rate,
                maximize=maximize,
            ),
        )
        self._set_options(options, fused=fused, capturable=capturable)

    def _carried_starts(self, group: Group) -> Group:
        d0 = group["d0"]
        return dict(d=d0, d_max=d0, d_numerator=0.0, d_denom=0.0, d_hat=d0, k=0)

    def _imported(self, group: Group, param: Tensor, state: State) -> State:
        state = dict(state)
        for key in _FLAT_IN_PRODIGYOPT:
            if not isinstance(value := state.get(key), Tensor) or value.shape == param.shape:
                continue
            if value.shape == (param.numel(),):
                state[key] = value.view(param.shape)
            elif key == "p0" and value.dim() == 0:  # it stands for weights that were all zero
                state[key] = torch.zeros_like(param)
        return state

    def _exported(self, group: Group, param: Tensor, state: State) -> State:
        flat = {key: state[key].flatten() for key in _FLAT_IN_PRODIGYOPT}
        return state | flat | {"step": int(state["step"])}
