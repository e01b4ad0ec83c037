"""Knows on the host which calls only accumulate, so that they can leave out Muon's products.

The count of a window's calls lives on the parameters' device, and reading it would wait for a GPU.
So this counts along, for as long as nothing else can have changed it.
"""

from typing import Any

import torch

from fused_optim._rule import Group


class Foresight:
    def __init__(self) -> None:
        self._counter: torch.Tensor | None = None
        self._version = -1
        self._calls: int | None = None
        self._was_captured = False  # a graph's replays count unseen

    def only_accumulates(self, holder: Any, states: dict[Any, Any], length: int) -> bool:
        """Before a step. False also where that cannot be known."""
        counter, known, self._counter = _counter(holder.param_groups, states), self._counter, None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._was_captured = True
        if self._was_captured or getattr(holder, "found_inf", None) is not None:
            self._calls = None  # only the device sees an overflow, and does not count that call
        elif counter is None:
            self._calls = None if any(states.values()) else 0
        elif counter is not known or counter._version != self._version:
            self._calls = int(counter)  # once, as after a load
        return self._calls is not None and self._calls + 1 < length

    def count_call(self, groups: list[Group], states: dict[Any, Any], length: int) -> None:
        """After a step that has run."""
        if self._calls is not None and (counter := _counter(groups, states)) is not None:
            self._calls = self._calls + 1 if self._calls + 1 < length else 0
            self._counter, self._version = counter, counter._version


def _counter(groups: list[Group], states: dict[Any, Any]) -> torch.Tensor | None:
    for group in groups:
        for param in group["params"]:
            if "accumulated_grad" in (state := states.get(param, {})):
                counter = state.get("accumulated_calls")
                return counter if isinstance(counter, torch.Tensor) else None
    return None
