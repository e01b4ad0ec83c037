"""The base of the classes that follow another library's: its arguments, and its checkpoints."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from torch import Tensor

from fused_optim._engine import FusedOptimizer
from fused_optim._rule import Group
from fused_optim._state import State


def refuse_arguments(name: str, lacking: Mapping[str, tuple[Any, str]], given: Group) -> None:
    """`lacking` gives each key's only value besides None, and what to do without the others."""
    for key, (allowed, remedy) in lacking.items():
        if given.get(key) not in (None, allowed):
            raise ValueError(f"fused_optim: {name} has no {key}={given[key]!r}. {remedy}.")


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


class PortedOptimizer(FusedOptimizer):
    """A rule's carried options live in the groups, where the other library keeps them. On a GPU
    they are tensors, so that a step need not wait; in a checkpoint they are always numbers."""

    # The other library's arguments that this class lacks, as `refuse_arguments` takes them.
    _lacking: ClassVar[Mapping[str, tuple[Any, str]]] = MappingProxyType({})
    # Group keys that the other library's class reads, and this one does not keep.
    _exported_keys: ClassVar[Mapping[str, Any]] = MappingProxyType({})

    def _carried_starts(self, group: Group) -> Group:
        """The carried options of a group that has taken no step."""
        return dict.fromkeys(self._rule.carried, 0)

    def _refuse_lacking(self, given: Group) -> None:
        refuse_arguments(type(self).__name__, self._lacking, given)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._refuse_lacking(param_group)
        super().add_param_group(param_group)
        # Before it is built, any such key is left from another optimizer.
        given = param_group if self._is_built else {}
        for key, start in self._carried_starts(param_group).items():
            param_group[key] = _as_number(given.get(key, start))

    def _adapt_saved(self, group: Group, saved: Group) -> None:
        for key in self._rule.carried:
            saved[key] = _as_number(saved[key])
            if key in ("k", "step"):
                saved[key] = int(saved[key])

    def _adapt_loaded(self, group: Group, saved: Group, states: dict[Any, State]) -> None:
        self._refuse_lacking(saved)
        super()._adapt_loaded(group, saved, states)
        if absent := (self.defaults.keys() & self._rule.group_keys) - saved.keys():
            raise ValueError(
                f"fused_optim: cannot load a group that lacks {sorted(absent)} into "
                f"{type(self).__name__}; is it from another kind of optimizer? Nothing was changed."
            )
        for key, start in self._carried_starts(saved).items():
            saved[key] = _as_number(saved.get(key, start))
        for param, saved_id in zip(group["params"], saved["params"], strict=True):
            if state := states.get(saved_id):
                states[saved_id] = self._imported(saved, param, state)

    def _imported(self, group: Group, param: Tensor, state: State) -> State:
        """A parameter's state in our form, from that or from the other library's."""
        return state

    def _exported(self, group: Group, param: Tensor, state: State) -> State:
        """The reverse."""
        return state

    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint that the other library's class can continue from.

        It leaves out averages, an open accumulation window, and the extra bits of master weights.
        """
        checkpoint, states = super().torch_state_dict(), {}
        for group, saved in zip(self.param_groups, checkpoint["param_groups"], strict=True):
            saved.update({**self._exported_keys, **saved})
            for param, saved_id in zip(group["params"], saved["params"], strict=True):
                # Those classes take any state for a sign that the first update is done.
                if (state := checkpoint["state"].get(saved_id)) and state["step"] > 0:
                    states[saved_id] = self._exported(group, param, state)
        return {**checkpoint, "state": states}
