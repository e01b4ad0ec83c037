"""What an optimizer must know of the other ranks, and what it refuses for lack of that."""

import copy
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fused_optim import _dtypes, _no_sync, _state
from fused_optim._base import OptimizerBase
from fused_optim._placement import Placement, has_parallel_experts, is_flattened, ranks_of
from fused_optim._rule import Group, Rule

_TAKE_NORM = ("max_grad_norm", "skip_nonfinite")


class NormGroup:
    """The `norm_group`, and the parameters that others of its ranks count in its norm."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.left_to_others: set[Tensor] = set()

    @property
    def group(self) -> Any:
        if self._group is None:
            raise RuntimeError(
                "fused_optim: a process group cannot be pickled, so this optimizer has lost its "
                "norm_group. Assign optimizer.norm_group again."
            )
        return self._group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = type(self)(self._group)
        other.left_to_others = copy.deepcopy(self.left_to_others, memo)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None,)


def _process_group(group: Any) -> Any:
    if dist.is_available() and isinstance(group, DeviceMesh) and group.ndim == 1:
        return group.get_group()
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "fused_optim: norm_group must be a process group that this rank is in, or a device "
            f"mesh of one dimension, but is {group!r}"
        )
    return group


def _calling_zero() -> Any:
    """ZeroRedundancyOptimizer tells the optimizer that it builds nothing, but it is the caller."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    frames = traceback.walk_stack(None) if module in sys.modules else ()
    return next(
        (f.f_locals["self"] for f, _ in frames if f.f_globals.get("__name__") == module), None
    )


def refuse_partial_clipping(params: list[Tensor]) -> None:
    """For `clip_grad_norm_`, which knows of no other ranks."""
    flat = (
        list(filter(is_flattened, params)) if dist.is_available() and dist.is_initialized() else []
    )
    if flat and Placement(flat, None).why_norm_is_partial(None):
        raise RuntimeError(
            "fused_optim: clip_grad_norm_ would see only this rank's shards of "
            "FullyShardedDataParallel's gradients. Call the wrapper's clip_grad_norm_, or give "
            "the optimizer max_grad_norm and norm_group."
        )


def _is_one_vector(params: list[Tensor]) -> bool:
    return len(params) == 1 and type(params[0]) is Tensor and params[0].dim() == 1


def _no_zero() -> None:
    return None


class WithRanks(OptimizerBase):
    _rule: ClassVar[Rule]

    # The native code reads this, and hands it to `Shards`.
    _norm_group: NormGroup | None
    # Gives the ZeroRedundancyOptimizer that this steps a share of the parameters for, or None.
    _zero: Callable[[], Any]
    # Each is called with the optimizer by `step()`, after the closure. Most optimizers have none.
    _step_checks: tuple[Callable[[Any], None], ...]
    # The parameters that look like DeepSpeed's flat buffers, but that the user gave.
    _given_vectors: tuple[Tensor, ...]

    def _fresh_attributes(self) -> dict[str, Any]:
        own = {"_norm_group": None, "_zero": _no_zero, "_step_checks": (), "_given_vectors": ()}
        return super()._fresh_attributes() | own

    def __getstate__(self) -> dict[str, Any]:
        own = {"_norm_group": self._norm_group, "_given_vectors": self._given_vectors}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if dist.is_available() and self.param_groups:
            self._watch_for_no_sync()

    @property
    def norm_group(self) -> Any:
        """The process group whose ranks hold different gradients of one model, or None."""
        return self._norm_group and self._norm_group.group

    @norm_group.setter
    def norm_group(self, group: Any) -> None:
        optimizer, before = self._unwrapped(), self._norm_group
        optimizer._set_norm_group(group)
        try:
            optimizer._check_ranks([])
        except ValueError:
            optimizer._norm_group = before
            raise

    def _set_norm_group(self, group: Any) -> None:
        """Takes the constructor's `norm_group`, or None. It enters no group and no checkpoint."""
        self._norm_group = None if group is None else NormGroup(_process_group(group))
        if zero := _calling_zero():
            self._zero = weakref.ref(zero)
            # It has copied its keyword arguments into all of these, and would save them.
            for each in (zero.defaults, *zero.param_groups, *self.param_groups):
                each.pop("norm_group", None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("norm_group") and not _calling_zero():
            raise ValueError(
                "fused_optim: norm_group applies to the whole optimizer. Give it to the "
                "constructor, not in a parameter group."
            )
        super().add_param_group(param_group)
        if _is_one_vector(param_group["params"]):
            self._unwrapped()._given_vectors += tuple(param_group["params"])
        try:  # a rule without state would not come back for its check
            if self._norm_group or vars(self._unwrapped()).get("_grad_norm") is not None:
                self._unwrapped()._check_ranks([])
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_ranks(self, missing: _state.Missing) -> None:
        """Raises if a step would not give the single-process result.

        It is called before `missing` state is made, and with none whenever options may have been
        set: by the constructor, by a load, and at the first step that takes a norm.
        """
        if not (dist.is_available() and self.param_groups):
            return
        self._watch_for_no_sync()
        if not dist.is_initialized():
            return
        if "deepspeed" in sys.modules:
            self._check_not_replaced_by_buffers()
        self._check_forms([(group, param) for group, param, _ in missing] or self._all_params())
        if option := next(filter(self.param_groups[0].get, _TAKE_NORM), None):
            self._check_norm(option, f"turn {option} off")
        for member in {self._member_of(group) for group in self.param_groups}:
            if member._rule.sums_over_all:
                self._check_norm(type(member).__name__, "use another optimizer")

    def _watch_for_no_sync(self) -> None:
        # ZeRO loads a checkpoint's options without a call to this optimizer.
        may_accumulate = (self.param_groups[0].get("accumulation_steps") or 1) > 1 or self._zero()
        if may_accumulate and _no_sync.refuse_unaveraged not in self._step_checks:
            _no_sync.start_watching()
            self._step_checks += (_no_sync.refuse_unaveraged,)

    def _all_params(self) -> list[tuple[Group, Tensor]]:
        return [(group, param) for group in self.param_groups for param in group["params"]]

    def _check_not_replaced_by_buffers(self) -> None:
        """DeepSpeed replaces a group's parameters with one flat copy, which has no mark. It may
        also step each group alone, so that not even a `norm_group` would give the model's norm."""
        for group in self.param_groups:
            member, params = self._member_of(group), group["params"]
            if not _is_one_vector(params) or params[0] in set(member._given_vectors):
                continue
            rule = member._rule.for_group(group)
            # A schedule-free optimizer could not put its average into the model.
            needs_model = rule.needs_whole_tensors or rule.sums_over_all or hasattr(member, "eval")
            unfit = [type(member).__name__] if needs_model else []
            if unfit := unfit or list(filter(group.get, (*_TAKE_NORM, "ema_decay"))):
                raise RuntimeError(
                    f"fused_optim: {unfit[0]} needs the model's own tensors, but DeepSpeed gives "
                    "the optimizer flattened copies. Use an elementwise optimizer such as AdamW, "
                    "and leave clipping to DeepSpeed's config; or shard with fully_shard."
                )

    def _check_forms(self, params: list[tuple[Group, Tensor]]) -> None:
        placement = Placement((param for _, param in params), self._zero())
        for group, param in params:
            member = self._member_of(group)
            rule = member._rule.for_group(group)
            if rule.needs_whole_tensors and (reason := placement.why_not_whole(param)):
                name = type(member).__name__ + ("" if rule is member._rule else " with caution")
                raise RuntimeError(
                    f"fused_optim: {name} needs whole tensors, and cannot step "
                    f"{_state.name_among(self.param_groups, param)}: {reason}. Shard with "
                    "fully_shard or other DTensors, or use an elementwise optimizer such as AdamW."
                )
            if _dtypes.chosen_by(group) == torch.int8 and is_flattened(param):
                raise RuntimeError(
                    "fused_optim: state_dtype=torch.int8 cannot be used with "
                    "FullyShardedDataParallel, which could not save its blocks. Use torch.bfloat16."
                )

    def _check_norm(self, option: str, remedy: str) -> None:
        if has_parallel_experts():
            raise ValueError(
                f"fused_optim: {option} cannot be used with Megatron's expert parallelism, where "
                f"no one group holds each gradient once. Let Megatron clip, and {remedy}."
            )
        placement = Placement((param for _, param in self._all_params()), self._zero())
        ranks = ranks_of(self._norm_group.group) if self._norm_group else None
        if where := placement.why_norm_is_partial(ranks):
            raise ValueError(
                f"fused_optim: {option} cannot be used {where} without a norm_group of all the "
                "ranks that hold other gradients of the model, since each rank would see only a "
                f"part of the norm. Pass norm_group=, or {remedy}. Nothing was changed."
            )
        if self._norm_group and ranks:
            if (param := placement.find_ambiguous(ranks)) is not None:
                raise ValueError(
                    "fused_optim: norm_group overlaps the DTensors' meshes, and it is not known "
                    "whether those ranks hold copies of "
                    f"{_state.name_among(self.param_groups, param)}. Make it a DTensor on the "
                    "whole mesh, or pass a group with one rank of each pipeline stage."
                )
            self._norm_group.left_to_others = placement.left_to_others(ranks)
