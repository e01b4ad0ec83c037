"""Keeps all parameters in one accumulation window, while options and groups change around it."""

from collections.abc import Iterator
from typing import Any

from fused_optim._base import OptimizerBase
from fused_optim._rule import Group
from fused_optim._state import WINDOW_KEYS, State, keys_in, shared_counts


class WithWindow(OptimizerBase):
    _may_have_window: bool
    # Whether the last call averaged. If not, frozen parameters were left out of the window.
    _was_averaging: bool

    def _fresh_attributes(self) -> dict[str, Any]:
        return super()._fresh_attributes() | {"_may_have_window": False, "_was_averaging": False}

    def _window_states(self, groups: list[Group]) -> Iterator[State]:
        states = (self.state.get(param, {}) for group in groups for param in group["params"])
        return (state for state in states if isinstance(state, dict) and WINDOW_KEYS & state.keys())

    def _must_close_window(self, groups: list[Group], length: int | None) -> bool:
        """Whether accumulation was turned off with a window open. Frees the sums once none is."""
        if length not in (None, 1):
            averages = groups[0].get("ema_decay") is not None
            if averages and not self._was_averaging:
                self._catch_up()
            self._may_have_window, self._was_averaging = True, averages
        elif self._may_have_window:
            states = list(self._window_states(groups))
            if any("accumulated_grad" in each and each.get("accumulated_calls") for each in states):
                return True
            for state in states:
                _leave_window(state)
            self._may_have_window = any(self._window_states(self.param_groups))
        return False

    def _catch_up(self) -> None:
        calls = shared_counts(self.param_groups, self.state)["accumulated_calls"]
        for state in self._window_states(self.param_groups):
            if "accumulated_grad" not in state:
                state["accumulated_calls"].copy_(calls)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # A parameter that was out of the optimizer for a while has missed calls.
        if self.state and (returning := list(self._window_states(self.param_groups[-1:]))):
            calls = shared_counts(self.param_groups[:-1], self.state)["accumulated_calls"]
            for state in returning:
                if state.get("accumulated_calls") != calls:
                    _leave_window(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._may_have_window = not WINDOW_KEYS.isdisjoint(keys_in(self.state))
        self._was_averaging = False


def _leave_window(state: State) -> None:
    for key in WINDOW_KEYS:
        state.pop(key, None)
