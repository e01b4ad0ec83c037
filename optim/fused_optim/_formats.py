"""Conversions to and from int8 state and master weights, done by the kernels that use them."""

import torch
from torch import Tensor

from fused_optim._descriptors import op_options, op_stages

_ROW, _ROW_BYTES = 128, 144


def int8_shape(param: Tensor) -> list[int]:
    return [-(-param.numel() // _ROW), _ROW_BYTES]


def _recode(plain: Tensor, stored: list[Tensor], into_state: bool, **stages: float) -> None:
    options = op_options("recode", given_step=1, into_state=into_state)
    torch.ops.fused_optim.step(
        "recode", [plain], [plain], stored, options, [], stages=op_stages(**stages)
    )


def compress(values: Tensor) -> Tensor:
    codes = values.new_zeros(int8_shape(values), dtype=torch.int8)
    _recode(values.detach().to(torch.float32, copy=True), [codes], into_state=True)
    return codes


def expand(codes: Tensor, param: Tensor) -> Tensor:
    values = torch.zeros_like(param, dtype=torch.float32)
    _recode(values, [codes.to(param.device, copy=True)], into_state=False)
    return values


def master_of(param: Tensor, stored: Tensor) -> Tensor:
    """The fp32 weight that a 16-bit parameter and its state 'master_weight' stand for."""
    weight = torch.zeros_like(param, dtype=torch.float32)
    _recode(param.detach().clone(), [weight, stored.clone()], into_state=True, master_weights=True)
    return weight
