"""python -m benchmarks.features: what else users call, beside torch's own way to do the same."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

import fused_optim
from benchmarks.cases import Params, Step, make_params
from benchmarks.timing import race
from benchmarks.workloads import shapes_of
from fused_optim.apex import amp_C, multi_tensor_applier

# Each takes parameters of its own, and whether to give our call or torch's.
Feature = Callable[[Params, bool], Step]


def adamw(params: Any, ours: bool, scaled: bool = False) -> Any:
    cls: Any = fused_optim.AdamW if ours else torch.optim.AdamW
    return cls(params, fused=scaled or not ours)


def gradients(params: Params) -> list[Any]:
    return [param.grad for param in params]


def clipping(params: Params, ours: bool) -> Step:
    """The limit falls, so that every call has to scale."""
    clip: Any = fused_optim.clip_grad_norm_ if ours else torch.nn.utils.clip_grad_norm_
    limits = (0.999**call for call in range(10**9))
    return lambda: clip(params, next(limits), foreach=True)


def loss_scaling(params: Params, ours: bool) -> Step:
    optimizer = adamw(params, ours, scaled=True)
    scaler = torch.amp.GradScaler(params[0].device.type, init_scale=1.0, growth_interval=10**9)
    scaler.scale(params[0].new_ones(()))

    def step() -> None:
        scaler.step(optimizer)
        scaler.update()

    return step


def scheduling(params: Params, ours: bool) -> Step:
    optimizer = adamw([{"params": [param]} for param in params], ours)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)

    def step() -> None:
        optimizer.step()
        scheduler.step()

    return step


def in_backward(params: Params, ours: bool) -> Step:
    """Torch's recipe has an optimizer for each parameter. The pass only hands out gradients."""
    grads = gradients(params)
    for param in params:
        param.requires_grad_().grad = None

    def step_one(param: torch.Tensor) -> None:
        each[param].step()
        each[param].zero_grad()

    if ours:
        fused_optim.step_in_backward(optimizer := adamw(params, ours))
    else:
        each = {param: adamw([param], ours) for param in params}
        for param in params:
            param.register_post_accumulate_grad_hook(step_one)

    def step() -> None:
        torch.autograd.backward(params, grads)
        if ours:
            optimizer.step()

    return step


def averages_in_place(params: Params, ours: bool) -> Step:
    optimizer = fused_optim.AdamW(params, ema_decay=0.99)
    optimizer.step()
    averages = [optimizer.state[param]["ema"] for param in params]

    @torch.no_grad()
    def swap() -> None:
        if ours:
            with optimizer.ema_weights():
                return
        weights = [param.clone() for param in params]
        torch._foreach_copy_(params, averages)
        torch._foreach_copy_(params, weights)

    return swap


def apex_norm(params: Params, ours: bool) -> Step:
    grads, flag = gradients(params), params[0].new_zeros(1, dtype=torch.int32)
    if ours:
        return lambda: multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [grads], False)
    return lambda: torch.nn.utils.get_total_norm(grads, foreach=True)


def apex_scale(params: Params, ours: bool) -> Step:
    grads, flag = gradients(params), params[0].new_zeros(1, dtype=torch.int32)
    if ours:
        return lambda: multi_tensor_applier(amp_C.multi_tensor_scale, flag, [grads, grads], -1.0)
    found, factor = flag.float(), flag.new_full((), -1, dtype=torch.float32)
    return lambda: torch._amp_foreach_non_finite_check_and_unscale_(grads, found, factor)


FEATURES: dict[str, Feature] = {
    "clip_grad_norm_": clipping,
    "GradScaler.step": loss_scaling,
    "a group each, scheduled": scheduling,
    "step_in_backward": in_backward,
    "ema_weights": averages_in_place,
    "multi_tensor_l2norm": apex_norm,
    "multi_tensor_scale": apex_scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument(
        "--workload", nargs="+", default=["tiny", "timm:mobilenetv3_small_100", "transformers:bert"]
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    for workload in args.workload:
        shapes = shapes_of(workload)
        print(f"{workload}: {len(shapes)} tensors; ours in ms, and times as fast as torch")
        for name, feature in FEATURES.items():
            steps = {
                who: feature(make_params(shapes, torch.float32, args.device), who == "ours")
                for who in ("ours", "torch")
            }
            ours, peer = (time.wall for time in race(steps, args.device, 9).values())
            print(f"  {name:<26}{ours * 1e3:>10.3f}{peer / ours:>7.2f}x", flush=True)


if __name__ == "__main__":
    main()
