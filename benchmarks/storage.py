"""python -m benchmarks.storage: AdamW on gpt2 in each storage format, for time and for bytes."""

import argparse
import functools
import importlib.util
from typing import Any

import torch

import fused_optim
from benchmarks.cases import Step, make_params
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS

FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "fp32": (torch.float32, {}),
    "fp32, bf16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "fp32, int8 state": (torch.float32, {"state_dtype": torch.int8}),
    "bf16": (torch.bfloat16, {}),
    "bf16, master": (torch.bfloat16, {"master_weights": True}),
    "bf16, master, int8 state": (
        torch.bfloat16,
        {"master_weights": True, "state_dtype": torch.int8},
    ),
    "bf16, int8 state": (torch.bfloat16, {"state_dtype": torch.int8}),
    "bf16, to nearest": (torch.bfloat16, {"stochastic_rounding": False}),
}
# For some formats, other libraries' ways to the same end: modules, and their classes.
PEERS = {
    "bf16": {"optimi": "AdamW"},  # which keeps small updates by Kahan summation
    "bf16, int8 state": {"bitsandbytes.optim": "AdamW8bit", "torchao.optim": "AdamW8bit"},
}


def _parts(tensor: Any) -> list[torch.Tensor]:
    """torchao wraps codes and scales in one tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor] if isinstance(tensor, torch.Tensor) else []
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def bytes_held(optimizer: torch.optim.Optimizer) -> int:
    storages = (
        part.untyped_storage()
        for param in optimizer.param_groups[0]["params"]
        for tensor in (param, param.grad, *optimizer.state[param].values())
        for part in _parts(tensor)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def bytes_in_backward(optimizer: Any) -> tuple[int, int]:
    """At rest, and at the peak of a backward pass through a chain that uses each parameter once."""
    params = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    peaks: list[int] = []
    hooks = [
        param.register_post_accumulate_grad_hook(lambda _: peaks.append(bytes_held(optimizer)))
        for param in params
    ]
    with fused_optim.step_in_backward(optimizer):
        torch.autograd.backward(torch.stack([param.sum() for param in params]).sum())
    for hook in hooks:
        hook.remove()
    return bytes_held(optimizer), max(peaks)


def offloaded(names: list[str]) -> None:
    """Against torchao's CPUOffloadOptimizer, if that is installed."""
    shapes = WORKLOADS["gpt2"]
    print(f"{'':<30}{'ms':>8}{'GB/s each way':>16}   against torchao")
    for name in names:
        dtype, options = FORMATS[name]
        optimizer = fused_optim.AdamW(make_params(shapes, dtype, "cuda"), offload=True, **options)
        steps: dict[str, Step] = {"ours": optimizer.step}
        if importlib.util.find_spec("torchao"):
            params = [param.requires_grad_() for param in make_params(shapes, dtype, "cuda")]
            peer = importlib.import_module("torchao.optim").CPUOffloadOptimizer(
                params, torch.optim.AdamW, fused=True
            )
            # It fetches gradients in the backward pass, which is left out of its time.
            torch.autograd.backward(params, [torch.randn_like(param) for param in params])
            queue = dict(peer.queue)
            steps["torchao"] = functools.partial(_step_with_queue, peer, queue)
        ours, *others = (time.wall for time in race(steps, "cuda", 7).values())
        state = (value for each in optimizer.state.values() for value in each.values())
        rate = sum(value.nbytes for value in state if value.is_cpu) / ours / 1e9
        ratios = "".join(f"{seconds / ours:.2f}x" for seconds in others)
        print(f"{name:<30}{ours * 1e3:>8.2f}{rate:>16.1f}   {ratios}", flush=True)


def _step_with_queue(peer: Any, queue: dict[Any, Any]) -> None:
    """torchao steps only the parameters that a backward pass has queued."""
    peer.queue.update(queue)
    peer.step()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--offload", action="store_true", help="with state in the host's memory")
    args = parser.parse_args()
    if args.offload and args.device != "cuda":
        parser.error("--offload needs --device cuda")
    if args.offload:
        offloaded(args.format)
        return
    shapes = WORKLOADS["gpt2"]
    elements = sum(torch.Size(shape).numel() for shape in shapes)
    fused = torch.optim.AdamW(make_params(shapes, torch.float32, args.device), fused=True).step
    print(
        f"{'':<30}{'ms':>8}{'against torch fused fp32':>26}"
        "   bytes a parameter; with step_in_backward; its peak"
    )
    for name in args.format:
        dtype, options = FORMATS[name]
        optimizer = fused_optim.AdamW(make_params(shapes, dtype, args.device), **options)
        libraries = {
            module: getattr(importlib.import_module(module), cls)(
                make_params(shapes, dtype, args.device), lr=1e-3
            )
            for module, cls in PEERS.get(name, {}).items()
            if importlib.util.find_spec(module.partition(".")[0])
        }
        steps: dict[str, Step] = {"ours": optimizer.step, "torch": fused}
        steps |= {module: each.step for module, each in libraries.items()}
        ours, peer, *others = (time.wall for time in race(steps, args.device, 7).values())
        sizes = "; ".join(
            f"{size / elements:.2f}"
            for size in (bytes_held(optimizer), *bytes_in_backward(optimizer))
        )
        print(f"{name:<30}{ours * 1e3:>8.2f}{peer / ours:>25.2f}x   {sizes}", flush=True)
        for (module, each), seconds in zip(libraries.items(), others, strict=True):
            size = bytes_held(each) / elements
            print(f"  {module} takes {seconds / ours:.1f}x as long, and {size:.2f} bytes")
        del optimizer, steps, libraries


if __name__ == "__main__":
    main()
