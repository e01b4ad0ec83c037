from math import inf
from types import MappingProxyType
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim._modes import WithModes
from fused_optim._options import Options, check_range
from fused_optim._rule import BETAS, DECOUPLED, Group, Rule, Source, constant


class _ScheduleFree(WithModes):
    _exported_keys = MappingProxyType({"foreach": True})

    def __init__(self, params: ParamsT, **defaults: object) -> None:
        super().__init__(params, {**defaults, "train_mode": False})

    def _carried_starts(self, group: Group) -> Group:
        return dict(k=0, weight_sum=0.0, lr_max=-1.0, scheduled_lr=0.0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            share = self._share_of_average(self.defaults | param_group)
            if not 0 < share < 1:
                name = "beta1" if "betas" in self.defaults else "momentum"
                raise ValueError(f"Invalid {name}: {share}; it must be above 0 and below 1")
        super().add_param_group(param_group)


class ScheduleFreeAdamW(_ScheduleFree):
    """Schedule-free AdamW (Defazio et al., 2024, "The Road Less Scheduled"), as schedulefree's
    `AdamWScheduleFree`. With Adam's `v`, free of its bias:

    ```
    z -= lr * (g / (sqrt(v) + eps) + weight_decay * y)
    x = the average of all z so far, each weighted by step**r * (largest lr)**weight_lr_power
    y = beta1 * x + (1 - beta1) * z
    ```

    The model holds `y` after `train()`, which steps need, and the result `x` after `eval()`.

    Args:
        warmup_steps: the steps over which the rate rises to `lr`. No scheduler is needed.
    """

    _rule = Rule("schedule_free", {**BETAS, **DECOUPLED, "adaptive": constant(True)})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_range(0, inf, lr=lr, eps=eps, weight_decay=weight_decay, warmup_steps=warmup_steps)
        check_range(0, 1, beta2=betas[1])
        super().__init__(
            params,
            lr=lr,
            betas=tuple(betas),
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            maximize=maximize,
        )
        self._set_options(options, fused=fused, capturable=capturable)

    def _share_of_average(self, group: Group) -> float:
        return float(group["betas"][0])


class ScheduleFreeSGD(_ScheduleFree):
    """Schedule-free SGD, as schedulefree's `SGDScheduleFree`: `ScheduleFreeAdamW` without the
    division, and with `momentum` for beta1."""

    _rule = Rule(
        "schedule_free",
        {
            **DECOUPLED,
            "beta1": Source("momentum"),
            **dict.fromkeys(("adaptive", "beta2", "eps"), constant(0)),
        },
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_range(0, inf, lr=lr, weight_decay=weight_decay, warmup_steps=warmup_steps)
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            maximize=maximize,
        )
        self._set_options(options, fused=fused, capturable=capturable)

    def _share_of_average(self, group: Group) -> float:
        return float(group["momentum"])
