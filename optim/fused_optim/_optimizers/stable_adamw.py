from math import inf
from types import MappingProxyType
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._options import Options, check_range
from fused_optim._ported import PortedOptimizer
from fused_optim._rule import BETAS, DECOUPLED, Group, Rule, optional
from fused_optim._state import State

_OPTIMI_STATE = ("eps_sq", "kahan_comp", "mean_square")


def _join_betas(group: Group, otherwise: tuple[float, float]) -> None:
    """Optimi's groups have a key for each beta, where torch's schedulers do not look."""
    if group.keys() & {"beta1", "beta2"}:
        first, second = group.get("betas", otherwise)
        group["betas"] = (group.pop("beta1", first), group.pop("beta2", second))


class StableAdamW(PortedOptimizer):
    """StableAdamW (Wortsman et al., 2023, "Stable and low-precision training for large-scale
    vision-language models"), as optimi's: AdamW in which each tensor's `lr` is

    ```
    lr / max(1, sqrt(mean(g**2 / max(v, eps**2))))
    ```

    Args:
        decouple_lr: the weights shrink by `lr / max_lr * weight_decay`, not `lr * weight_decay`.
        max_lr: the peak of the schedule; by default `lr`.
    """

    _rule = Rule("stable_adamw", {**BETAS, **DECOUPLED, "max_lr": optional("max_lr")})
    _lacking = MappingProxyType(
        {
            "kahan_sum": (False, "Leave it out for stochastic rounding, or use master_weights"),
            "gradient_release": (False, "Use fused_optim.step_in_backward"),
        }
    )
    _exported_keys = MappingProxyType(
        dict(kahan_sum=False, foreach=None, triton=False, gradient_release=False, setup=True)
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._refuse_lacking({"kahan_sum": kahan_sum, "gradient_release": gradient_release})
        check_range(0, inf, lr=lr, eps=eps, weight_decay=weight_decay, max_lr=max_lr or 0)
        check_range(0, 1, beta1=betas[0], beta2=betas[1])
        super().__init__(
            params,
            dict(
                lr=lr,
                betas=tuple(betas),
                eps=eps,
                weight_decay=weight_decay,
                decouple_lr=decouple_lr,
                max_lr=float(lr) if decouple_lr and max_lr is None else max_lr,
                maximize=maximize,
            ),
        )
        self._set_options(options, fused=fused, capturable=capturable)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _join_betas(param_group, self.defaults["betas"])
            if (group := self.defaults | param_group)["decouple_lr"] and not group["max_lr"]:
                raise ValueError("decouple_lr needs a max_lr above 0: the peak of the schedule")
        super().add_param_group(param_group)

    def _adapt_loaded(self, group: Group, saved: Group, states: dict[Any, State]) -> None:
        saved.pop("kahan_sum", None)  # optimi turns it on by itself
        _join_betas(saved, group["betas"])
        super()._adapt_loaded(group, saved, states)

    def _imported(self, group: Group, param: Tensor, state: State) -> State:
        if "eps_sq" not in state:
            return {} if state.keys() == {"mean_square"} else state
        return {"step": group["step"]} | {k: v for k, v in state.items() if k not in _OPTIMI_STATE}

    def _exported(self, group: Group, param: Tensor, state: State) -> State:
        moments = {key: state[key] for key in ("exp_avg", "exp_avg_sq")}
        eps_sq = torch.tensor(group["eps"] ** 2, dtype=param.dtype)
        return moments | {"eps_sq": eps_sq, "kahan_comp": None}

    def torch_state_dict(self) -> dict[str, Any]:
        checkpoint = super().torch_state_dict()
        for group in checkpoint["param_groups"]:
            group["step"] = torch.tensor(group["step"], dtype=torch.int32)
            group["beta1"], group["beta2"] = group.pop("betas")
        return checkpoint
