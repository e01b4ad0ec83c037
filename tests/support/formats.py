"""The storage formats, and the run that the files in tests/checkpoints come from."""

import torch
from torch.nn import Parameter

import fused_optim
from composed import ALL

INT8 = {"state_dtype": torch.int8}
KINDS = {
    "master": (torch.bfloat16, {"master_weights": True}),
    "master-fp16": (torch.float16, {"master_weights": True}),
    "stochastic": (torch.bfloat16, {}),
    "bf16-state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "int8": (torch.float32, INT8),
    "master-int8": (torch.bfloat16, {"master_weights": True, **INT8}),
    "stochastic-int8": (torch.bfloat16, INT8),
}


def saved_run(kind, shape):
    """Inputs that do not depend on torch's generator. A matrix's gradients span many binades."""
    dtype, options = KINDS[kind]
    count = torch.Size(shape).numel()
    param = Parameter(torch.arange(-count // 2, count // 2).div(16).to(dtype).reshape(shape))
    optimizer = fused_optim.AdamW([param], lr=0.01, **options, **(ALL if kind == "master" else {}))
    param.grad = param.detach().roll(3) / 4
    if param.dim() > 1:
        param.grad *= 2.0 ** -(torch.arange(count) * 7 % 17).reshape(shape)
    return optimizer
