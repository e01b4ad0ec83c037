"""The attributes of an optimizer, kept so that trainers' wrappers reach them.

Lightning's and Fabric's wrappers are subclasses of the optimizer's class that skip its `__init__`,
and forward only the attributes that they fail to find. So no attribute has a default on the class,
and a method that assigns one does it on `self._unwrapped()`.
"""

import weakref
from typing import Any, Self

import torch

from fused_optim import _offload


class OptimizerBase(torch.optim.Optimizer):
    _itself: weakref.ref[Self]
    _loans: _offload.Loans
    # Gives the `Combined` that this is a member of, or else this.
    _whole: weakref.ref[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(self._fresh_attributes())
        super().__init__(*args, **kwargs)

    def _fresh_attributes(self) -> dict[str, Any]:
        """What a new optimizer starts with, and a copy too, but for what `__getstate__` adds."""
        itself = weakref.ref(self)
        return {"_itself": itself, "_whole": itself, "_loans": _offload.Loans()}

    def _unwrapped(self) -> Self:
        """The optimizer itself, even when this is called on a wrapper."""
        optimizer = self._itself()
        assert optimizer is not None
        return optimizer

    def _member_of(self, group: dict[str, Any]) -> Any:
        """The optimizer whose rule and state serve a group: this one, unless it is a `Combined`."""
        return self

    def _wait_for_state(self) -> None:
        """Comes before the host reads or writes state that may be offloaded."""
        for group in self.param_groups:
            if "offload" in group:
                _offload.wait(group["params"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_itself" not in vars(self):  # it is a copy, and not being loaded
            vars(self).update(self._fresh_attributes() | vars(self))
        super().__setstate__(state)
