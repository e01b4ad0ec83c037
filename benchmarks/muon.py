"""python -m benchmarks.muon [--device cuda] [--workload llama-1b]: Muon beside torch's and dion's.

Without bf16 units, torch takes minutes for one step of a whole model on a CPU.
"""

import argparse
import importlib
import importlib.util

import torch

import fused_optim
from benchmarks.cases import Step, make_params
from benchmarks.timing import race
from benchmarks.workloads import Shapes


def _llama(width: int, inner: int, keys: int) -> Shapes:
    attention: Shapes = [(width, width), (keys, width), (keys, width), (width, width)]
    return [*attention, (inner, width), (inner, width), (width, inner)]


def _gpt2(width: int) -> Shapes:
    return [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]


SMALL: dict[str, Shapes] = {
    "tiny": [(64, 32), (64, 64), (10, 64)],
    "lora": [(8, 1024), (1024, 8)] * 224,
    "gpt-layer": _gpt2(256),
    "llama-layer": _llama(288, 768, 96),
}
LARGE: dict[str, Shapes] = {
    "gpt2": _gpt2(768) * 12,
    "llama-1b": _llama(2048, 8192, 512) * 16,
    "llama-8b-4-layers": _llama(4096, 14336, 1024) * 4,
    "experts": [(768, 2048)] * 384,
}


def contenders(shapes: Shapes, dtype: torch.dtype, device: str) -> dict[str, Step]:
    def params() -> list[torch.Tensor]:
        return make_params(shapes, dtype, device)

    steps: dict[str, Step] = {
        "ours": fused_optim.Muon(params()).step,
        "torch": torch.optim.Muon(params()).step,
    }
    if importlib.util.find_spec("dion"):
        dion = importlib.import_module("dion")
        steps["dion"] = dion.Muon(params(), nesterov=True, use_triton=device == "cuda").step
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workload", nargs="+", choices=SMALL | LARGE)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.workload or (SMALL | LARGE if args.device == "cuda" else SMALL):
        steps = contenders((SMALL | LARGE)[name], getattr(torch, args.dtype), args.device)
        times = {key: time.wall for key, time in race(steps, args.device, args.rounds).items()}
        ours = times.pop("ours")
        peers = (f"{key} {time * 1e3:.2f} ms ({time / ours:.2f}x)" for key, time in times.items())
        print(f"{name:<18} ours {ours * 1e3:.2f} ms", *peers, sep="   ", flush=True)


if __name__ == "__main__":
    main()
