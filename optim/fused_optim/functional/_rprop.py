from torch import Tensor

from fused_optim.functional._base import FunctionalOptimizer, column, scriptable, start
from fused_optim.functional._call import common_options, run
from fused_optim.functional._signatures import saveable


@saveable
def rprop(
    params: list[Tensor],
    grads: list[Tensor],
    prevs: list[Tensor],
    step_sizes: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    maximize: bool = False,
    differentiable: bool = False,
    has_complex: bool = False,
    stochastic_rounding: bool = True,
    *,
    step_size_min: float,
    step_size_max: float,
    etaminus: float,
    etaplus: float,
) -> None:
    """`torch.optim.rprop.rprop`, fused."""
    run(
        "rprop",
        params,
        grads,
        {"prev": prevs, "step_size": step_sizes},
        {"step": state_steps},
        common_options(0.0, 0.0, maximize),
        {
            "eta_minus": etaminus,
            "eta_plus": etaplus,
            "step_size_min": step_size_min,
            "step_size_max": step_size_max,
        },
        differentiable,
        stochastic_rounding,
    )


@scriptable
class FunctionalRprop(FunctionalOptimizer):
    """`torch.optim.Rprop`'s update, for gradients that are passed to `step`."""

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
        foreach: bool = False,
        maximize: bool = False,
        _allow_empty_param_list: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults = {"lr": lr}
        self.defaults, self.param_group, self.state = start(
            defaults, params, _allow_empty_param_list
        )
        self.etas = etas
        self.step_sizes = step_sizes
        self.maximize = maximize
        self.stochastic_rounding = stochastic_rounding
        if not (etas[0] > 0 and etas[0] < 1 and etas[1] > 1):
            raise ValueError(f"Invalid etas: {etas}; they must lie on either side of 1, above 0")

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        return self._counted_state(param, {"prev": 0.0, "step_size": self.defaults["lr"]})

    def _update(
        self, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]]
    ) -> None:
        rprop(
            params,
            grads,
            column(states, "prev"),
            column(states, "step_size"),
            column(states, "step"),
            step_size_min=self.step_sizes[0],
            step_size_max=self.step_sizes[1],
            etaminus=self.etas[0],
            etaplus=self.etas[1],
            maximize=self.maximize,
            stochastic_rounding=self.stochastic_rounding,
        )
