"""Muon in float64, as its papers have it, and a count of the products that a step runs."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

QUINTIC = (3.4445, -4.7750, 2.0315)


def newton_schulz(matrix, triples=(QUINTIC,) * 5, dtype=torch.float64):
    """In bf16 this is torch's arithmetic: each product is rounded once. Its own bf16 products take
    minutes on a CPU without bf16 units."""

    def stored(x):
        return x.to(dtype).double()

    x = stored(matrix)
    x = x.mT if (tall := x.size(-2) > x.size(-1)) else x
    x = stored(x / stored(x.norm(dim=(-2, -1), keepdim=True)).clamp(min=1e-7))
    for a, b, c in triples:
        gram = stored(x @ x.mT)
        x = stored(a * x + stored(b * gram + c * gram @ gram) @ x)
    return x.mT if tall else x


def with_spectrum(name, rows, columns):
    side = min(rows, columns)
    index = torch.arange(side, dtype=torch.float64)
    values = {
        "flat": torch.ones_like(index),
        "power-law": 1 / (index + 1),
        "exponential": (-12 * index / side).exp(),
        "low-rank": (index < 3).double(),
        "rank-one": (index < 1).double(),
    }[name]
    left, right = (torch.linalg.qr(torch.randn(n, side).double())[0] for n in (rows, columns))
    return (left * values @ right.T / values.norm()).float()


class ReferenceMuon(torch.optim.Optimizer):
    def __init__(self, params, lr, **options):
        super().__init__(params, dict(lr=lr, weight_decay=0.1, momentum=0.95) | options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (each for each in group["params"] if each.grad is not None):
                state, momentum = self.state[param], group["momentum"]
                buffer = state.setdefault("momentum_buffer", torch.zeros_like(param))
                buffer.lerp_(param.grad, 1 - momentum)
                direction = param.grad.lerp(buffer, momentum)
                if group.get("matrices") == "flattened":
                    direction = direction.flatten(1)
                splits = group.get("row_splits") or 1
                sizes = direction.size(-2) // splits if isinstance(splits, int) else list(splits)
                moments = state.setdefault("rows", torch.zeros_like(direction[..., :1]))
                parts = zip(direction.split(sizes, -2), moments.split(sizes, -2), strict=True)
                update = torch.cat([self._update(group, *part) for part in parts], -2)
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(group["lr"] * update.view(param.shape))

    def _update(self, group, direction, moments):
        update = newton_schulz(direction, group.get("ns_coefficients", (QUINTIC,) * 5))
        if beta := group.get("row_beta"):
            moments.lerp_(update.square().mean(-1, keepdim=True), 1 - beta)
            even = update / (moments.sqrt() + 1e-10)
            norm, new_norm = (x.norm(dim=(-2, -1), keepdim=True) for x in (update, even))
            update = even * norm / (new_norm + 1e-10)
        rows, columns = direction.shape[-2:]
        if group.get("adjust_lr_fn") == "match_rms_adamw":
            return update * 0.2 * math.sqrt(max(rows, columns))
        return update * math.sqrt(max(1, rows / columns))


class Products(TorchDispatchMode):
    """Counts multiplications. `run=False` leaves the products out. `in_fp32` takes them in fp32 and
    rounds once, as a GPU does, and far faster than a CPU's own 16-bit routines."""

    def __init__(self, run=True, in_fp32=False):
        super().__init__()
        self.run, self.in_fp32, self.dtypes = run, in_fp32, set()
        self.calls = self.multiplications = self.exchanges = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.exchanges += "alltoall" in func.name()
        if func in (torch.ops.aten.addmm_.default, torch.ops.aten.baddbmm_.default):
            self.calls += 1
            self.multiplications += args[0].numel() * args[1].size(-1)
            self.dtypes.add(args[0].dtype)
            if not self.run:
                return args[0]
            if self.in_fp32:
                return args[0].copy_(func(*(each.float() for each in args), **(kwargs or {})))
        return func(*args, **(kwargs or {}))
