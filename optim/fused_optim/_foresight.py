"""Knows on the host which calls only accumulate, so that they can leave out Muon's products.

The count of a window's calls lives on the parameters' device, and reading it would wait for a GPU.
So this counts along, for as long as nothing else can have changed it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fused_optim._rule import Group, Rule


class Foresight:
    def __init__(self) -> None:
        self._counter: torch.Tensor | None = None
        self._version = -1
        self._calls = 0
        self._was_captured = False  # a graph's replays count unseen

    @contextlib.contextmanager
    def call(self, holder: Any, states: dict[Any, Any], length: int) -> Iterator[None]:
        """Around a step, whose native call reads `holder._only_accumulates`."""
        calls = self._calls_so_far(holder, states)
        before = _counter(holder.param_groups, states)
        version = 0 if before is None else before._version
        self._counter = None  # unless the step succeeds
        holder._only_accumulates = calls is not None and calls + 1 < length
        try:
            yield
        finally:
            holder._only_accumulates = False
        counter = _counter(holder.param_groups, states)
        # The step that only makes state counts no call.
        if calls is not None and counter is not None and counter._version == version + 1:
            self._counter, self._version = counter, counter._version
            self._calls = calls + 1 if calls + 1 < length else 0

    def _calls_so_far(self, holder: Any, states: dict[Any, Any]) -> int | None:
        """In the open window. None where only the device can know."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._was_captured = True
        if self._was_captured or getattr(holder, "found_inf", None) is not None:
            return None  # a call that overflows is not counted
        if (counter := _counter(holder.param_groups, states)) is None:
            return None if any(states.values()) else 0
        if counter is self._counter and counter._version == self._version:
            return self._calls
        return int(counter)  # once, as after a load


def has_products(rules: Rule | list[Rule]) -> bool:
    return (
        any(rule.has_products for rule in rules) if isinstance(rules, list) else rules.has_products
    )


def _counter(groups: list[Group], states: dict[Any, Any]) -> torch.Tensor | None:
    for group in groups:
        for param in group["params"]:
            if "accumulated_grad" in (state := states.get(param, {})):
                counter = state.get("accumulated_calls")
                return counter if isinstance(counter, torch.Tensor) else None
    return None
