"""Each tensor's L2 norm, for front ends that look for overflow in a list."""

import torch
from torch import Tensor

from fused_optim._descriptors import op_options

_OPTIONS = op_options("l2norm", given_step=1)


def norms_of(tensors: list[Tensor], device: torch.device) -> Tensor:
    """In float64, so that large finite float32 values are not taken for an overflow."""
    norms = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    torch.ops.fused_optim.step("l2norm", tensors, tensors, norms.unbind(), _OPTIONS, [])
    return norms
