"""The collectives of a step on DTensors or with a `norm_group`. It is imported only for those."""

import math
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.tensor import DTensor

from fused_optim import _sightings
from fused_optim._exchange import Exchange, cuts_in_order, where_group_works
from fused_optim._placement import flattened_by
from fused_optim._ranks import NormGroup

# If gloo's thread were the last to hold a collective's tensors, it would need the interpreter to
# free them. After a script's last step that is shutting down, and the process would abort.
_last_gather: list[Any] = []


def local_like(tensor: DTensor, param: DTensor, is_gradient: bool) -> Tensor:
    if not is_gradient and tensor.placements != param.placements:
        raise RuntimeError(
            f"fused_optim: state is placed as {tensor.placements}, but its parameter as "
            f"{param.placements}. Nothing was changed."
        )
    # A copy waits for any collective that is still filling the tensor.
    with torch.no_grad():
        return tensor.redistribute(placements=param.placements).to_local().clone()


def drop_gathered_weights(params: set[Tensor]) -> None:
    """After a forward pass FSDP may keep whole weights, and would not see the shards change."""
    for module in list(_module_state_mapping):
        if isinstance(module, FSDPModule):
            module.reshard()
    for wrapper in _sightings.fsdp_wrappers():
        if params.isdisjoint(flattened_by(wrapper)) or wrapper._is_root is None:  # it has not run
            continue
        if wrapper._handle.uses_sharded_strategy:
            _reshard(wrapper, wrapper._handle, free_unsharded_flat_param=True)


def _combine(sums: Tensor, group: dist.ProcessGroup) -> None:
    """Each row has three sums and then a largest value. They are gathered, and then added in the
    order of the ranks, so that all get the same bits."""
    own = where_group_works(sums, group)
    parts = own.new_empty(group.size(), *own.shape)
    _last_gather[:] = [dist.all_gather(list(parts), own, group, async_op=True)]
    _last_gather[0].wait()
    sums.copy_(torch.cat([parts[..., :-1].sum(0), parts[..., -1:].amax(0)], 1))


class Shards:
    """What the native step asks about its parameters, which it names by their positions.

    Every rank must make the same calls.
    """

    def __init__(self, params: list[Tensor], norm_group: NormGroup | None = None) -> None:
        self._params = params
        self._norm_group = norm_group
        # False for a parameter that is left out of this rank's total. None if none is.
        self.counted = None
        if norm_group and norm_group.left_to_others:
            self.counted = [param not in norm_group.left_to_others for param in params]
        self._groups: list[tuple[dist.ProcessGroup, ...]] = [()]
        # For each split, a bit for each dimension that it cuts, and its number of ranks.
        self.cuts = [(0, 1)]
        known: dict[object, int] = {None: 0}
        # Equal for parameters that are split alike over the same ranks, and 0 for a whole one.
        self.splits = []
        for param in params:
            key = (param.device_mesh, param.placements) if isinstance(param, DTensor) else None
            if (split := known.get(key)) is None:
                split = known[key] = self._new_split(param)
            self.splits.append(split)

    def _new_split(self, param: Any) -> int:
        """Replicas are left out, so each counts once."""
        if param.device_mesh.get_coordinate() is None:
            return 0  # a rank outside the mesh has an empty tensor
        if any(placement.is_partial() for placement in param.placements):
            raise RuntimeError(
                "fused_optim: a parameter with a Partial placement has no norm on any one rank"
            )
        if not (cuts := cuts_in_order(param)):
            return 0
        groups = tuple(param.device_mesh.get_group(mesh_dim) for mesh_dim, _ in cuts)
        self._groups.append(groups)
        dims = sum({1 << dim for _, dim in cuts})
        self.cuts.append((dims, math.prod(group.size() for group in groups)))
        return len(self.cuts) - 1

    def share_sums(self, split: int, sums: Tensor) -> None:
        """Turns the rows of sums over shards into those over the whole tensors."""
        for group in self._groups[split]:
            _combine(sums, group)

    def share_total(self, sums: Tensor) -> None:
        """Turns the one row of sums over this rank's gradients into that over the whole model."""
        if self._norm_group:
            _combine(sums, self._norm_group.group)

    def exchange(self, index: int, *how: Any) -> Exchange:
        return Exchange(cast(DTensor, self._params[index]), *how)
