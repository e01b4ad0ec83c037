"""The other forms of the weights that the state may hold: moving averages and master weights."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from fused_optim import _dtypes, _formats, _state
from fused_optim._base import OptimizerBase


class WithWeights(OptimizerBase):
    _averages_in_place: bool

    def _fresh_attributes(self) -> dict[str, Any]:
        return super()._fresh_attributes() | {"_averages_in_place": False}

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Puts the moving averages into the parameters, and the weights back on leaving."""
        self = self._unwrapped()
        if self.param_groups[0].get("ema_decay") is None:
            raise RuntimeError("fused_optim: ema_weights() needs an optimizer made with ema_decay")
        params = [
            param
            for group in self.param_groups
            for param in group["params"]
            if "ema" in self.state.get(param, ())
        ]
        weights = [param.detach().clone() for param in params]
        outer, self._averages_in_place = self._averages_in_place, True
        try:
            _copy(params, [self.state[param]["ema"] for param in params])
            yield
        finally:
            _copy(params, weights)
            self._averages_in_place = outer

    def master_weight(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of a parameter in at least fp32, with the bits that `master_weights` keeps."""
        if (
            param.itemsize == 2
            and (stored := self.state.get(param, {}).get("master_weight")) is not None
        ):
            weight = torch.empty_like(param, dtype=torch.float32)
            _state.local(weight).copy_(
                _formats.master_of(_state.local(param), _state.local(stored))
            )
            return weight
        return param.detach().to(_dtypes.wide(param), copy=True)


def _copy(params: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    with torch.no_grad():
        for param, value in zip(params, values, strict=True):
            param.copy_(value)
    if any(map(_state.is_dtensor, params)):
        importlib.import_module("fused_optim._distributed").drop_gathered_weights()
