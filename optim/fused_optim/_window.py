"""Keeps all parameters in one accumulation window, while options and groups change around it."""

from collections.abc import Iterator
from typing import Any

from fused_optim._base import OptimizerBase
from fused_optim._rule import Group
from fused_optim._state import WINDOW_KEYS, State, shared_counts


class WithWindow(OptimizerBase):
    # The `accumulation_steps` that the state is known to suit, or 0 if none is.
    _window_length: int | None

    def _fresh_attributes(self) -> dict[str, Any]:
        return super()._fresh_attributes() | {"_window_length": 0}

    def _window_states(self, groups: list[Group]) -> Iterator[State]:
        states = (self.state.get(param, {}) for group in groups for param in group["params"])
        return (state for state in states if isinstance(state, dict) and WINDOW_KEYS & state.keys())

    def _must_close_window(self, groups: list[Group]) -> bool:
        """Whether accumulation was turned off with a window open. Frees the sums once none is."""
        length = groups[0].get("accumulation_steps")
        if length in (None, 1):
            states = list(self._window_states(groups))
            if any("accumulated_grad" in each and each.get("accumulated_calls") for each in states):
                return True
            for state in states:
                _leave_window(state)
            if any(self._window_states(self.param_groups)):  # `groups` were only a part
                return False
        self._unwrapped()._window_length = length
        return False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # A parameter that was out of the optimizer for a while has missed calls.
        if returning := list(self._window_states(self.param_groups[-1:])):
            calls = shared_counts(self.param_groups[:-1], self.state)["accumulated_calls"]
            for state in returning:
                if state.get("accumulated_calls") != calls:
                    _leave_window(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._window_length = 0


def _leave_window(state: State) -> None:
    for key in WINDOW_KEYS:
        state.pop(key, None)
