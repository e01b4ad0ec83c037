"""The other forms of the weights that the state may hold: moving averages and master weights."""

import contextlib
import copy
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from fused_optim import _dtypes, _formats, _state
from fused_optim._placement import is_flattened
from fused_optim._ranks import WithRanks


class WithWeights(WithRanks):
    _averages_in_place: bool

    def _fresh_attributes(self) -> dict[str, Any]:
        return super()._fresh_attributes() | {"_averages_in_place": False}

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Puts the moving averages into the parameters, and the weights back on leaving.

        Inside ZeroRedundancyOptimizer every rank must enter it, since each has only its share.
        """
        self = self._unwrapped()
        if self.param_groups[0].get("ema_decay") is None:
            raise RuntimeError("fused_optim: ema_weights() needs an optimizer made with ema_decay")
        params = [param for _, param in self._all_params() if "ema" in self.state.get(param, ())]
        self._drop_copies_of_weights()
        self._wait_for_state()
        weights = [param.detach().clone() for param in params]
        outer, self._averages_in_place = self._averages_in_place, True
        try:
            self._put_weights(params, [self.state[param]["ema"] for param in params])
            yield
        finally:
            self._put_weights(params, weights)
            self._averages_in_place = outer

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the moving averages in place of the weights.

        Under FSDP or ZeroRedundancyOptimizer every rank must call it.
        """
        groups = (self._zero() or self).param_groups
        if set(model.parameters()).isdisjoint(p for group in groups for p in group["params"]):
            raise ValueError(
                "fused_optim: this model has none of the optimizer's parameters. Give "
                "ema_state_dict() the model that is being trained, not a copy of it."
            )
        with self.ema_weights():
            return copy.deepcopy(model.state_dict())

    def _drop_copies_of_weights(self) -> None:
        torch.clear_autocast_cache()
        if shards := {p for _, p in self._all_params() if _state.is_dtensor(p) or is_flattened(p)}:
            importlib.import_module("fused_optim._distributed").drop_gathered_weights(shards)

    def _put_weights(self, params: list[torch.Tensor], values: list[torch.Tensor]) -> None:
        self._drop_copies_of_weights()
        with torch.no_grad():
            for param, value in zip(params, values, strict=True):
                param.copy_(value)
        if zero := self._zero():
            zero._sync_params()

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
