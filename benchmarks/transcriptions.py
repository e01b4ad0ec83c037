"""Peers for the rules that torch lacks: their defaults, written with torch's foreach ops."""

import itertools
from collections.abc import Callable

import torch

Tensors = list[torch.Tensor]
Step = Callable[[], object]


def _parts(params: Tensors, *starts: float) -> list[Tensors]:
    weights, grads = [p.detach() for p in params], [p.grad for p in params if p.grad is not None]
    return [weights, grads, *([torch.full_like(p, start) for p in weights] for start in starts)]


def lion(params: Tensors) -> Step:
    weights, grads, momenta = _parts(params, 0)

    def step() -> None:
        blends = torch._foreach_lerp(momenta, grads, 0.1)
        torch._foreach_sign_(blends)
        torch._foreach_add_(weights, blends, alpha=-1e-4)
        torch._foreach_lerp_(momenta, grads, 0.01)

    return step


def ftrl(params: Tensors, lr: float = 1e-3) -> Step:
    weights, grads, sums, linears = _parts(params, 0.1, 0)

    def step() -> None:
        fall = torch._foreach_sqrt(sums)
        torch._foreach_addcmul_(sums, grads, grads)
        roots = torch._foreach_sqrt(sums)
        torch._foreach_sub_(fall, roots)
        torch._foreach_add_(linears, grads)
        torch._foreach_addcmul_(linears, fall, weights, value=1 / lr)
        torch._foreach_zero_(weights)
        torch._foreach_addcdiv_(weights, linears, roots, value=-lr)

    return step


def lamb(params: Tensors) -> Step:
    weights, grads, means, squares = _parts(params, 0, 0)
    counts = itertools.count(1)

    def step() -> None:
        count = next(counts)
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, grads, grads, value=0.001)
        roots, correction = torch._foreach_sqrt(squares), (1 - 0.999**count) ** 0.5
        torch._foreach_add_(roots, 1e-6 * correction)
        directions = torch._foreach_mul(weights, 0.01)
        torch._foreach_addcdiv_(directions, means, roots, value=correction / (1 - 0.9**count))
        ratios = torch.stack(torch._foreach_norm(weights)) / torch.stack(
            torch._foreach_norm(directions)
        )
        torch._foreach_addcmul_(weights, directions, ratios.unbind(), value=-1e-3)

    return step


def novograd(params: Tensors) -> Step:
    weights, grads, means = _parts(params, 0)
    squared_norms, counts = torch.stack(torch._foreach_norm(grads)).square(), itertools.count(1)

    def step() -> None:
        count = next(counts)
        squared_norms.lerp_(torch.stack(torch._foreach_norm(grads)).square(), 0.001)
        divisors = (squared_norms / (1 - 0.999**count)).sqrt() + 1e-8
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_addcdiv_(weights, means, divisors.unbind(), value=-1e-3 / (1 - 0.9**count))

    return step


BY_NAME: dict[str, Callable[[Tensors], Step]] = {
    "Lion": lion,
    "Ftrl": ftrl,
    "LAMB": lamb,
    "NovoGrad": novograd,
}
