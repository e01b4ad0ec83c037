"""python -m benchmarks.keras_optimizers: `apply` against that of Keras's own optimizers."""

import argparse
import functools
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS, Shapes

os.environ["KERAS_BACKEND"] = "torch"

import keras

import fused_optim.keras as fused

# Shapes, and the speed-up that is the target on them.
MODELS: dict[str, tuple[Shapes, float]] = {
    "tiny": (WORKLOADS["tiny"], 2),
    "30M": ([(1024, 1024), (1024,)] * 29, 5),
}
NAMES = [name for name in fused.__all__ if name != "Optimizer"]


def _optimizer(module: ModuleType, name: str) -> Any:
    if name == "LossScaleOptimizer":
        return module.LossScaleOptimizer(module.Adam())
    return getattr(module, name)()


def _apply(optimizer: Any, grads: list[torch.Tensor]) -> Callable[[], object]:
    variables = [keras.Variable(torch.randn_like(grad)) for grad in grads]
    return functools.partial(optimizer.apply, grads, variables)


@torch.no_grad()  # as in `fit`
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    print(f"Keras {keras.__version__}, {arguments.device}, {torch.get_num_threads()} thread(s)")
    for model in arguments.models:
        shapes, target = MODELS[model]
        grads = [torch.randn(shape, device=arguments.device) for shape in shapes]
        print(f"\n{model}: {sum(map(math.prod, shapes)):,} elements, target {target}x")
        print(f"{'':20}{'Keras ms':>10}{'fused ms':>10}{'ratio':>8}")
        for name in arguments.optimizers:
            with keras.device(f"{arguments.device}:0"):
                contenders = {
                    label: _apply(_optimizer(module, name), grads)
                    for label, module in (("stock", keras.optimizers), ("fused", fused))
                }
                times = race(contenders, arguments.device, arguments.rounds)
            stock, ours = times["stock"].wall * 1e3, times["fused"].wall * 1e3
            verdict = "" if stock / ours >= target else "  below target"
            print(f"{name:20}{stock:10.3f}{ours:10.3f}{stock / ours:7.1f}x{verdict}", flush=True)


if __name__ == "__main__":
    main()
