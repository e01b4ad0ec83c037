"""What is timed: each case is one optimizer with one set of options, and its peers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import fused_optim
from benchmarks.floor import Sweep
from benchmarks.workloads import Shapes

Params = list[torch.Tensor]
Step = Callable[[], object]
Maker = Callable[[Params], Step]


def make_params(shapes: Shapes, dtype: torch.dtype, device: str) -> Params:
    """Equal values at every call. Drawing each would take longer than the timing."""
    pool = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def filled(shape: tuple[int, ...], values: torch.Tensor) -> torch.Tensor:
        tensor = pool.new_empty(shape)
        for part in tensor.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
        return tensor

    grads = pool.flip(0) / 100
    params: Params = [torch.nn.Parameter(filled(shape, pool)) for shape in shapes]
    for param in params:
        param.grad = filled(tuple(param.shape), grads)
    return params


@dataclass
class Case:
    optimizer: str
    options: dict[str, Any] = field(default_factory=dict)

    def ours(self, params: Params) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = getattr(fused_optim, self.optimizer)(
            params, **self.options
        )
        return optimizer

    def peers(self, compiled: bool) -> dict[str, Maker]:
        """Each path that torch has for this optimizer."""
        cls = getattr(torch.optim, self.optimizer)
        known = inspect.signature(cls).parameters
        paths = {
            "for-loop": {"foreach": False},
            "foreach": {"foreach": True},
            "fused": {"fused": True},
        }

        def maker(path: dict[str, bool]) -> Maker:
            return lambda params: cls(params, **self.options, **path).step

        peers = {name: maker(path) for name, path in paths.items() if path.keys() <= known.keys()}
        if compiled:
            peers["compiled"] = lambda params: torch.compile(cls(params, **self.options).step)
        return peers

    def sweeps(self, optimizer: torch.optim.Optimizer) -> list[Sweep]:
        """The bytes that the step must move, from the state that it made."""
        param = optimizer.param_groups[0]["params"][0]
        state = optimizer.state.get(param, {}).values()
        written = param.itemsize + sum(
            array.itemsize for array in state if array.shape == param.shape
        )
        return [Sweep(read=written + param.itemsize, written=written)]


CASES = {
    "SGD": Case("SGD", {"momentum": 0.9}),
    "SGD-plain": Case("SGD"),
    "Adam": Case("Adam"),
    "AdamW": Case("AdamW"),
    "Adagrad": Case("Adagrad"),
    "RMSprop": Case("RMSprop"),
}
