"""What is timed: each case is one optimizer with one set of options, and its peers."""

import importlib.util
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import fused_optim
from benchmarks import libraries, transcriptions
from benchmarks.floor import Sweep
from benchmarks.workloads import Shapes

Params = list[torch.Tensor]
Step = Callable[[], object]
Maker = Callable[[Params], Step]


FORMS = {
    "channels-last": "convolutions' weights",
    "flat": "weights and gradients off their alignment, as views of a flat buffer can be",
    "flat-grads": "only the gradients",
    "group-each": "a group for each parameter",
    "subnormal": "gradients whose squares are",
    "zeros": "gradients, as most rows of an embedding get",
}


def make_params(shapes: Shapes, dtype: torch.dtype, device: str, form: str | None = None) -> Params:
    """Equal values at every call. Drawing each would take longer than the timing."""
    pool = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def filled(shape: tuple[int, ...], values: torch.Tensor, offset: bool) -> torch.Tensor:
        tensor = pool.new_empty(math.prod(shape) + offset)[int(offset) :].view(shape)
        for part in tensor.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
        channels_last = form == "channels-last" and len(shape) == 4
        return tensor.contiguous(memory_format=torch.channels_last) if channels_last else tensor

    grads = pool.flip(0) * {"subnormal": 1e-20, "zeros": 0}.get(form or "", 0.01)
    params: Params = [torch.nn.Parameter(filled(shape, pool, form == "flat")) for shape in shapes]
    for param in params:
        param.grad = filled(tuple(param.shape), grads, form in ("flat", "flat-grads"))
    return params


@dataclass
class Case:
    optimizer: str
    options: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, Any] = field(default_factory=dict)
    group_each: bool = False

    def _groups(self, params: Params) -> Any:
        """With `group_each`, as under layer-wise decay of the learning rate."""
        return (
            [{"params": [param], "lr": 1e-3 * 0.999**i} for i, param in enumerate(params)]
            if self.group_each
            else params
        )

    def shapes(self, workload: Shapes) -> Shapes:
        if self.optimizer != "Muon":
            return workload
        # As in training, it gets the hidden matrices, and not the vectors or the embedding table.
        return [shape for shape in workload if len(shape) == 2 and max(shape) < 10000]

    def ours(self, params: Params) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = getattr(fused_optim, self.optimizer)(
            self._groups(params), **self.options, **self.stages
        )
        return libraries.training(optimizer)

    def peers(self, compiled: bool) -> dict[str, Maker]:
        """Each path that torch has for this optimizer, or else that other libraries have."""
        if self.optimizer in transcriptions.BY_NAME:
            return {"transcribed": transcriptions.BY_NAME[self.optimizer]}
        if not hasattr(torch.optim, self.optimizer) or self.options.get("cautious"):

            def stepper(make: Callable[[Any], torch.optim.Optimizer]) -> Maker:
                return lambda params: libraries.training(make(self._groups(params))).step

            found = libraries.peers(self.optimizer, self.options)
            return {name: stepper(make) for name, make in found.items()}
        cls = getattr(torch.optim, self.optimizer)
        known = inspect.signature(cls).parameters
        paths = {
            "for-loop": {"foreach": False},
            "foreach": {"foreach": True},
            "fused": {"fused": True},
        }

        def maker(path: dict[str, bool]) -> Maker:
            return lambda params: self._with_stages(
                cls(self._groups(params), **self.options, **path).step, params
            )

        peers = {name: maker(path) for name, path in paths.items() if path.keys() <= known.keys()}
        peers = peers or {"for-loop": maker({})}
        if self.optimizer in ("Adam", "AdamW", "Adagrad") and importlib.util.find_spec("deepspeed"):
            peers["deepspeed"] = lambda params: self._with_stages(self._deepspeed(params), params)
        if compiled:
            peers["compiled"] = lambda params: torch.compile(maker({})(params))
        return peers

    def _deepspeed(self, params: Params) -> Any:
        if not params[0].is_cpu:
            raise RuntimeError("it steps only CPU tensors")
        if self.optimizer == "Adagrad":
            return (
                importlib.import_module("deepspeed.ops.adagrad")
                .DeepSpeedCPUAdagrad(self._groups(params))
                .step
            )
        decoupled = self.optimizer == "AdamW"
        cls = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
        # Its state takes the parameters' dtype, so that it moves no more bytes than ours.
        return cls(
            self._groups(params),
            weight_decay=0.01 * decoupled,
            adamw_mode=decoupled,
            fp32_optimizer_states=False,
        ).step

    def _with_stages(self, step: Step, params: Params) -> Step:
        """The stages from torch's fastest parts."""
        if not self.stages:
            return step
        weights = [param.detach() for param in params]
        averages = [weight.clone() for weight in weights] if "ema_decay" in self.stages else []

        def composed() -> None:
            torch.nn.utils.clip_grad_norm_(params, self.stages["max_grad_norm"], foreach=True)
            step()
            if averages:
                torch._foreach_lerp_(averages, weights, 1 - self.stages["ema_decay"])

        return composed

    def sweeps(self, optimizer: torch.optim.Optimizer) -> list[Sweep]:
        """The fewest bytes that the step can move, from the state that it made."""
        group = optimizer.param_groups[0]
        param = max(
            (param for each in optimizer.param_groups for param in each["params"]), key=torch.numel
        )
        size, arrays = param.itemsize, optimizer.state.get(param, {}).items()
        sizes = {key: array.itemsize for key, array in arrays if array.shape == param.shape}
        first_weights = sizes.pop("p0", 0)  # Prodigy's update leaves them alone
        state, first, second = (
            sum(sizes.values()),
            sizes.get("exp_avg", 0),
            sizes.get("exp_avg_sq", 0),
        )
        update = Sweep(read=2 * size + state, written=size + state)
        gradients = [Sweep(size, 0)] if group.get("max_grad_norm") else []
        if group.get("cautious"):
            gradients.append(Sweep(size + first + second * (self.optimizer == "ADOPT"), 0))
        return gradients + {
            "StableAdamW": [Sweep(size + second, 0), update],
            "Prodigy": [Sweep(2 * size + sizes.get("s", 0) + first_weights, 0), update],
            "LAMB": [Sweep(2 * size + state, state), Sweep(size + state, size)],
            "NovoGrad": [Sweep(size, 0), update],
            "Adafactor": [Sweep(size, 0), Sweep(2 * size, 0), update],
        }.get(self.optimizer, [update])


_PLAIN = (
    "Adam AdamW Adagrad RMSprop Adadelta Adamax NAdam RAdam Rprop ASGD "
    "Ftrl LAMB NovoGrad Adafactor Muon "
    "ADOPT Adan AdEMAMix ScheduleFreeAdamW ScheduleFreeSGD RowwiseAdagrad"
)
CASES = {
    "SGD": Case("SGD", {"momentum": 0.9}),
    "SGD-plain": Case("SGD"),
    **{name: Case(name) for name in _PLAIN.split()},
    "Lion": Case("Lion", {"lr": 1e-4}),
    "StableAdamW": Case("StableAdamW", {"lr": 1e-3}),
    # The same gradient at every step would drive d to infinity.
    "Prodigy": Case("Prodigy", {"growth_rate": 1.0}),
    **{
        f"{name}+caution": Case(name, {"cautious": True})
        for name in ("AdamW", "Lion", "ADOPT", "Adan")
    },
    "AdamW+clip": Case("AdamW", stages={"max_grad_norm": 0.5}),
    "AdamW+clip+EMA": Case("AdamW", stages={"max_grad_norm": 0.5, "ema_decay": 0.999}),
}
