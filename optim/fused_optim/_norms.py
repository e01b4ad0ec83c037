"""L2 norms of a list of tensors, for front ends that clip it or look for overflow in it.

They are float64, so that large finite float32 values are not taken for an overflow.
"""

import torch
from torch import Tensor

from fused_optim._descriptors import op_options, op_stages

_EACH = op_options("l2norm", given_step=1)
_JOINT = op_options("l2norm", given_step=1, only_stages=True)
_TAKES_NORM = op_stages(skip_nonfinite=True)


def norms_of(tensors: list[Tensor], device: torch.device) -> Tensor:
    norms = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    torch.ops.fused_optim.step("l2norm", tensors, tensors, norms.unbind(), _EACH, [])
    return norms


def joint_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    norm = torch.zeros((), dtype=torch.float64, device=device)
    torch.ops.fused_optim.step(
        "l2norm", tensors, tensors, [], _JOINT, [], stages=_TAKES_NORM, grad_norm=norm
    )
    return norm
