"""python -m benchmarks.apex_and_functional [--optimizer Adam] [--workload gpt2] [--dtype bfloat16]

Times the apex and functional classes, eager and scripted, against the main classes and against
torch's functional classes.
"""

import argparse
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

import fused_optim
from benchmarks.cases import Params, Step, make_params
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS
from fused_optim import apex, functional

OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.01, "momentum": 0.9},
    **{name: {} for name in ("Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "RMSprop", "Rprop")},
    "LAMB": {},
    "NovoGrad": {},
}
# Where overhead for each tensor decides, and the peer is torch's functional class.
SMALL = ("tiny", "many", "lora")
OURS = ("apex", "functional", "scripted")


def scripted(optimizer: Any, grads: list[Tensor | None]) -> Step:
    """The optimizer and its gradients live in a compiled module, so a call converts nothing."""

    class Stepper(torch.nn.Module):
        grads: list[Tensor | None]

        def __init__(self) -> None:
            super().__init__()
            self.optimizer = optimizer
            self.grads = grads

        def forward(self) -> None:
            self.optimizer.step(self.grads)

    step: Step = torch.jit.script(Stepper())
    return step


def contenders(name: str, params: Params, with_torch: bool) -> dict[str, Step]:
    """They share the parameters, and each has its own state."""
    options, grads = OPTIONS[name], [param.grad for param in params]
    steps = {"main": getattr(fused_optim, name)(params, **options).step}
    if cls := getattr(apex, f"Fused{name}", None):
        steps["apex"] = cls(params, **options).step
    if cls := getattr(functional, f"Functional{name}", None):
        eager = cls(params, **options)
        steps["functional"] = lambda: eager.step(grads)
        steps["scripted"] = scripted(cls(params, **options), grads)
        if with_torch:
            module = importlib.import_module(f"torch.distributed.optim.functional_{name.lower()}")
            peer = getattr(module, f"_Functional{name}")(params, **options)
            steps["torch"] = lambda: peer.step(grads)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--optimizer", nargs="+", choices=OPTIONS, default=list(OPTIONS))
    parser.add_argument(
        "--workload", nargs="+", choices=WORKLOADS, default=["many", "lora", "resnet50"]
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    # Torch warns at every use that TorchScript is deprecated, and overrides any filter to do so.
    warnings.showwarning = lambda *_, **__: None

    print(f"torch {torch.__version__}, {args.device}, {args.dtype}, threads {args.threads}")
    print(f"{'':<29}{'time / main class':>33}{'speed-up on torch':>22}")
    names = "".join(f"{name:>11}" for name in (*OURS, *OURS[1:]))
    print(f"{'optimizer':<10}{'workload':<10}{'main, ms':>9}{names}")
    for workload in args.workload:
        for name in args.optimizer:
            params = make_params(WORKLOADS[workload], getattr(torch, args.dtype), args.device)
            times = race(contenders(name, params, workload in SMALL), args.device, args.rounds)
            pairs = [(ours, "main") for ours in OURS] + [("torch", ours) for ours in OURS[1:]]
            ratios = "".join(
                f"{times[a].wall / times[b].wall:>10.2f}x"
                if {a, b} <= times.keys()
                else f"{'-':>11}"
                for a, b in pairs
            )
            print(f"{name:<10}{workload:<10}{times['main'].wall * 1e3:>9.3f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
