"""What the classes with `cautious=` share."""

from typing import Any, ClassVar

from fused_optim._engine import FusedOptimizer
from fused_optim._rule import Group
from fused_optim._state import State


class WithCaution(FusedOptimizer):
    """The key enters a group only if it is true. In timm's checkpoints it is `caution`."""

    _own_keys: ClassVar[tuple[str, ...]] = ("cautious",)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("caution"):
            raise ValueError("fused_optim: timm's key 'caution' is named 'cautious' here")
        super().add_param_group(param_group)

    def _adapt_loaded(self, group: Group, saved: Group, states: dict[Any, State]) -> None:
        if saved.get("corrected_weight_decay") and "corrected_weight_decay" not in self.defaults:
            raise ValueError(
                f"fused_optim: this checkpoint uses timm's corrected_weight_decay, which "
                f"{type(self).__name__} lacks. Nothing was changed."
            )
        super()._adapt_loaded(group, saved, states)
        if saved.pop("caution", False):
            saved["cautious"] = True

    def torch_state_dict(self) -> dict[str, Any]:
        checkpoint = super().torch_state_dict()
        for group in checkpoint["param_groups"]:
            if group.pop("cautious", False):
                group["caution"] = True
        return checkpoint
