"""Peers for the rules that no library has as a torch optimizer: their defaults, in torch's ops."""

from collections.abc import Callable

import torch

Tensors = list[torch.Tensor]
Step = Callable[[], object]


def _parts(params: Tensors, *starts: float) -> list[Tensors]:
    weights, grads = [p.detach() for p in params], [p.grad for p in params if p.grad is not None]
    return [weights, grads, *([torch.full_like(p, start) for p in weights] for start in starts)]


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


def rowwise_adagrad(params: Tensors) -> Step:
    """FBGEMM has it only inside its embedding tables."""
    weights, grads = ([x.unsqueeze(-1) if x.dim() < 2 else x for x in xs] for xs in _parts(params))
    sums = [weight.new_zeros(*weight.shape[:-1], 1) for weight in weights]

    def step() -> None:
        for weight, grad, total in zip(weights, grads, sums, strict=True):
            norms = torch.linalg.vector_norm(grad, dim=-1, keepdim=True)
            total.addcmul_(norms, norms, value=1 / grad.size(-1))
            weight.addcdiv_(grad, total.sqrt().add_(1e-8), value=-1e-2)

    return step


BY_NAME: dict[str, Callable[[Tensors], Step]] = {"Ftrl": ftrl, "RowwiseAdagrad": rowwise_adagrad}
