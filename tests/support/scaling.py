"""Steps under a GradScaler."""

import pytest
import torch

from helpers import (
    params_of,
)

either_way = pytest.mark.parametrize("fused", [None, True], ids=["plain", "fused"])


def scaled_step(scaler, optimizer, overflow=False, unscale_first=False):
    params = [param for param in params_of(optimizer) if param.grad is not None]
    for param in params:
        param.grad = scaler.scale(param.grad).reshape(param.shape)
    if overflow:
        params[0].grad.view(-1)[0] = torch.inf
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
