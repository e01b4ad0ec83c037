"""The collectives of a step on DTensors. The native code imports this when it meets one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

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


def drop_gathered_weights() -> None:
    """After a forward pass FSDP2 may keep whole weights, and would not see the shards change."""
    for module in list(_module_state_mapping):
        if isinstance(module, FSDPModule):
            module.reshard()


class Shards:
    """See csrc/torch/shards.h."""

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._groups: dict[tuple[dist.ProcessGroup, ...], int] = {(): 0}
        known: dict[object, int] = {}
        self.splits = []
        for param in params:
            key = (id(param.device_mesh), param.placements) if isinstance(param, DTensor) else None
            if key not in known:
                known[key] = self._groups.setdefault(_groups_over(param), len(self._groups))
            self.splits.append(known[key])

    def _dtensor(self, index: int) -> DTensor:
        param = self._params[index]
        assert isinstance(param, DTensor)
        return param

    def shape(self, index: int) -> tuple[int, ...]:
        return tuple(self._params[index].shape)

    def share_sums(self, split: int, sums: Tensor) -> None:
        """Gathered, and then added in the order of the ranks, so that all get the same bits."""
        for group in list(self._groups)[split]:
            parts = sums.new_empty(group.size(), *sums.shape)
            _last_gather[:] = [dist.all_gather(list(parts), sums, group, async_op=True)]
            _last_gather[0].wait()
            sums.copy_(torch.cat([parts[..., :-1].sum(0), parts[..., -1:].amax(0)], 1))

    def gather(self, index: int, shard: Tensor) -> Tensor:
        param = self._dtensor(index)
        spread = DTensor.from_local(
            shard.contiguous(),
            param.device_mesh,
            param.placements,
            shape=param.shape,
            stride=(param.size(1), 1),
        )
        return spread.full_tensor().clone()

    def shard_of(self, index: int, whole: Tensor) -> Tensor:
        param = self._dtensor(index)
        return distribute_tensor(
            whole, param.device_mesh, param.placements, src_data_rank=None
        ).to_local()


def _groups_over(param: Tensor) -> tuple[dist.ProcessGroup, ...]:
    """The ranks that hold different parts of it. Replicas are left out, so each counts once."""
    if not isinstance(param, DTensor):
        return ()
    if any(placement.is_partial() for placement in param.placements):
        raise RuntimeError(
            "fused_optim: a parameter with a Partial placement has no norm on any one rank"
        )
    return tuple(
        param.device_mesh.get_group(dim)
        for dim, placement in enumerate(param.placements)
        if not placement.is_replicate()
    )
