import torch
from torch import Tensor

from fused_optim.functional._base import FunctionalOptimizer, scriptable, start
from fused_optim.functional._call import check_length, common_options, new_array, rounding_step, run
from fused_optim.functional._signatures import saveable


@saveable
def sgd(
    params: list[Tensor],
    d_p_list: list[Tensor],
    momentum_buffer_list: list[Tensor | None],
    has_sparse_grad: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    step: int = 0,
    stochastic_rounding: bool = True,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    """`torch.optim.sgd.sgd`, fused. With momentum, each None in the list becomes a buffer.

    Torch's arguments have no count to seed stochastic rounding. It needs `step`, the number of
    this call from 1.
    """
    if step < 0:
        raise ValueError(f"fused_optim: step must be at least 1, or 0 for none, but is {step}")
    stochastic_rounding = stochastic_rounding and step > 0
    arrays: dict[str, list[Tensor]] = {}
    counters: dict[str, list[Tensor]] = {}
    buffers: list[Tensor] = []
    starts = False
    if momentum != 0:
        check_length("momentum_buffer_list", len(momentum_buffer_list), params)
        for index, buffer in enumerate(momentum_buffer_list):
            if buffer is None:
                starts = True
                buffer = new_array(params[index], 0.0)
            buffers.append(buffer)
        arrays["momentum_buffer"] = buffers
    if step == 0:
        step = rounding_step(buffers)
    elif momentum != 0:
        step = max(step, 2)  # at 1, a buffer would start afresh
    if starts:
        # Counts made for this call tell the kernel which buffers take their first gradient.
        counts = [0 if buffer is None else step - 1 for buffer in momentum_buffer_list]
        counters["step"] = list(torch.tensor(counts).unbind())
    common = common_options(lr, weight_decay, maximize, given_step=0 if starts else step)
    own = {"momentum": momentum, "dampening": dampening, "nesterov": float(nesterov)}
    run(
        "sgd",
        params,
        d_p_list,
        arrays,
        counters,
        common,
        own,
        False,
        stochastic_rounding,
        grad_scale,
        found_inf,
    )
    # After a skipped first step, the next one is the first.
    if starts and (found_inf is None or not bool(found_inf)):
        for index, started in enumerate(buffers):
            momentum_buffer_list[index] = started


@scriptable
class FunctionalSGD(FunctionalOptimizer):
    """`torch.optim.SGD`'s update, for gradients that are passed to `step`."""

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 1e-2,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
        _allow_empty_param_list: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
        }
        self.defaults, self.param_group, self.state = start(
            defaults, params, _allow_empty_param_list
        )
        self.nesterov = nesterov
        self.maximize = maximize
        self.stochastic_rounding = stochastic_rounding
        # The calls so far, by their first parameter. Torch's `state` has no place for a count.
        self._calls = torch.jit.annotate(dict[Tensor, int], {})
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        return state

    def _update(
        self, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]]
    ) -> None:
        if len(params) == 0:
            return
        momentum, step = self.defaults["momentum"], self._calls.get(params[0], 0) + 1
        buffers: list[Tensor | None] = []
        if momentum != 0:
            for state in states:
                buffers.append(state.get("momentum_buffer"))
        sgd(
            params,
            grads,
            buffers,
            weight_decay=self.defaults["weight_decay"],
            momentum=momentum,
            lr=self.defaults["lr"],
            dampening=self.defaults["dampening"],
            nesterov=self.nesterov,
            maximize=self.maximize,
            step=step,
            stochastic_rounding=self.stochastic_rounding,
        )
        self._calls[params[0]] = step
        for index, buffer in enumerate(buffers):
            if buffer is not None:
                states[index]["momentum_buffer"] = buffer
