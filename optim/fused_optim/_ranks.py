"""What an optimizer must know of the other ranks, and what it refuses for lack of that."""

import sys
import traceback
from typing import Any

from fused_optim._base import OptimizerBase
from fused_optim._state import Missing


def _called_by_zero() -> bool:
    """ZeroRedundancyOptimizer tells the optimizer that it builds nothing, but it is the caller."""
    zero = "torch.distributed.optim.zero_redundancy_optimizer"
    return zero in sys.modules and any(
        frame.f_globals.get("__name__") == zero for frame, _ in traceback.walk_stack(None)
    )


class WithRanks(OptimizerBase):
    _inside_zero: bool

    def _fresh_attributes(self) -> dict[str, Any]:
        return super()._fresh_attributes() | {"_inside_zero": False}

    def _set_norm_group(self, group: Any) -> None:
        """Takes the constructor's `norm_group`, or None. It enters no group and no checkpoint."""
        self._inside_zero = _called_by_zero()

    def _check_ranks(self, missing: Missing) -> None:
        """Raises if a step would not give the single-process result.

        It is called before `missing` state is made, and with none whenever options may have been
        set: by the constructor, by a load, and at the first step that takes a norm.
        """
        for name in ("max_grad_norm", "skip_nonfinite") if self._inside_zero else ():
            if self.param_groups[0].get(name):
                raise ValueError(
                    f"{name} cannot be used inside ZeroRedundancyOptimizer, where each rank's "
                    "optimizer sees only some of the gradients. Set it to None, and call "
                    "fused_optim.clip_grad_norm_ before step()."
                )
