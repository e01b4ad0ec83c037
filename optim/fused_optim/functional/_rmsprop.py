from torch import Tensor

from fused_optim import _dtypes
from fused_optim.functional._base import FunctionalOptimizer, column, scriptable, start
from fused_optim.functional._call import common_options, run
from fused_optim.functional._signatures import saveable


@saveable
def rmsprop(
    params: list[Tensor],
    grads: list[Tensor],
    square_avgs: list[Tensor],
    grad_avgs: list[Tensor],
    momentum_buffer_list: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    stochastic_rounding: bool = True,
    *,
    lr: float | Tensor,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    centered: bool,
) -> None:
    """`torch.optim.rmsprop.rmsprop`, fused."""
    arrays = {"square_avg": square_avgs}
    if momentum != 0:
        arrays["momentum_buffer"] = momentum_buffer_list
    if centered:
        arrays["grad_avg"] = grad_avgs
    run(
        "rmsprop",
        params,
        grads,
        arrays,
        {"step": state_steps},
        common_options(lr, weight_decay, maximize),
        {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": float(centered)},
        differentiable,
        stochastic_rounding,
    )


@scriptable
class FunctionalRMSprop(FunctionalOptimizer):
    """`torch.optim.RMSprop`'s update, for gradients that are passed to `step`."""

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        foreach: bool = False,
        maximize: bool = False,
        _allow_empty_param_list: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
        }
        self.defaults, self.param_group, self.state = start(
            defaults, params, _allow_empty_param_list
        )
        self.centered = centered
        self.maximize = maximize
        self.stochastic_rounding = stochastic_rounding

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        arrays = {"square_avg": 0.0}
        if self.defaults["momentum"] != 0:
            arrays["momentum_buffer"] = 0.0
        if self.centered:
            arrays["grad_avg"] = 0.0
        state = self._counted_state(param, arrays)
        if self.centered:  # in 16 bits, their difference would be noise
            for key in ["square_avg", "grad_avg"]:
                state[key] = state[key].to(_dtypes.wide(param))
        return state

    def _update(
        self, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]]
    ) -> None:
        rmsprop(
            params,
            grads,
            column(states, "square_avg"),
            column(states, "grad_avg", self.centered),
            column(states, "momentum_buffer", self.defaults["momentum"] != 0),
            column(states, "step"),
            lr=self.defaults["lr"],
            alpha=self.defaults["alpha"],
            eps=self.defaults["eps"],
            weight_decay=self.defaults["weight_decay"],
            momentum=self.defaults["momentum"],
            centered=self.centered,
            maximize=self.maximize,
            stochastic_rounding=self.stochastic_rounding,
        )
