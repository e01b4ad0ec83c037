"""python -m benchmarks.housekeeping: all that surrounds AdamW's steady step, and its scaling."""

import argparse
from types import ModuleType

import torch

import fused_optim
from benchmarks.cases import Params, Step, make_params
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS


def chores(optim: ModuleType, params: Params, **options: bool) -> dict[str, Step]:
    optimizer, grads = optim.AdamW(params, **options), [param.grad for param in params]
    optimizer.step()
    checkpoint = optimizer.state_dict()

    def drop_gradients() -> None:
        optimizer.zero_grad()
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad

    return {
        "construction": lambda: optim.AdamW(params, **options),
        "construction and first step": lambda: optim.AdamW(params, **options).step(),
        "zero_grad, and setting them again": drop_gradients,
        "zero_grad(set_to_none=False)": lambda: optimizer.zero_grad(set_to_none=False),
        "state_dict": optimizer.state_dict,
        "load_state_dict": lambda: optimizer.load_state_dict(checkpoint),
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    print("Torch's faster path over ours:")
    for workload in ("tiny", "many", "resnet50"):
        params = make_params(WORKLOADS[workload], dtype, device)
        all_chores = {
            "ours": chores(fused_optim, params),
            "default": chores(torch.optim, params),
            "fused": chores(torch.optim, params, fused=True),
        }
        for name in all_chores["ours"]:
            ours, *peers = (
                time.wall
                for time in race(
                    {who: each[name] for who, each in all_chores.items()}, device, 7
                ).values()
            )
            print(
                f"{workload:<10}{name:<36}{ours * 1e3:>10.3f} ms{min(peers) / ours:>7.2f}x",
                flush=True,
            )

    print("Time of a step with ten times as much:")
    for name, small, large in [
        ("tensors", [(256,)] * 10_000, [(256,)] * 100_000),
        ("elements", [(2**21,)] * 8, [(10 * 2**21,)] * 8),
    ]:
        steps = {
            str(i): fused_optim.AdamW(make_params(list(shapes), dtype, device)).step
            for i, shapes in enumerate((small, large))
        }
        before, after = (time.wall for time in race(steps, device, 7).values())
        print(f"{name:<10}{after / before:>6.1f}x")


if __name__ == "__main__":
    main()
