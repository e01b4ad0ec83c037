"""Reads from parameters and their wrappers which ranks hold the rest of a model, and which hold
copies. Nothing here communicates. Ranks are those of the default process group."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from fused_optim import _sightings
from fused_optim._state import is_dtensor

Ranks = frozenset[int]


def ranks_of(group: Any) -> Ranks:
    return frozenset(dist.get_process_group_ranks(group))


def is_flattened(param: Tensor) -> bool:
    """Whether it is one of FSDP1's flat parameters, or a view of one."""
    return getattr(param, "_fsdp_flattened", False)


def flattened_by(wrapper: Module) -> list[Tensor]:
    """Not those of the FSDP1 wrappers within it."""
    flats = getattr(wrapper, "params", ())
    return [param for flat in flats for param in (flat, *(flat._params or ()))]


def _is_tensor_parallel(param: Tensor) -> bool:
    """Megatron's mark on a plain tensor that is a slice of a larger one."""
    return getattr(param, "tensor_model_parallel", False) and not is_dtensor(param)


def _megatron() -> Any:
    """Its module that knows the process groups, if they have been made."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state and state.model_parallel_is_initialized() else None


def has_parallel_experts() -> bool:
    """Megatron spreads experts and the other weights over two different grids of ranks."""
    megatron = _megatron()
    return bool(megatron and megatron.get_expert_model_parallel_world_size() > 1)


class Placement:
    """Of some of an optimizer's parameters. `zero` is the ZeroRedundancyOptimizer around it."""

    def __init__(self, params: Iterable[Tensor], zero: Any) -> None:
        self._params, self._zero = set(params), zero
        self._rank, self._world = dist.get_rank(), ranks_of(dist.group.WORLD)
        self._mesh_ranks: dict[Any, Ranks] = {}

    @functools.cached_property
    def _fsdp(self) -> dict[Tensor, Any]:
        return {param: each for each in _sightings.fsdp_wrappers() for param in flattened_by(each)}

    @functools.cached_property
    def _ddp(self) -> dict[Any, set[Tensor]]:
        """The wrappers that average some of these gradients, each with all that it averages."""
        averaged = {
            wrapper: {param for param in wrapper._module_parameters if param.requires_grad}
            for wrapper in _sightings.ddp_wrappers()
        }
        return {each: params for each, params in averaged.items() if params & self._params}

    def _mesh(self, param: Any) -> Ranks:
        if (mesh := param.device_mesh) not in self._mesh_ranks:
            self._mesh_ranks[mesh] = frozenset(mesh.mesh.flatten().tolist())
        return self._mesh_ranks[mesh]

    @functools.cached_property
    def _meshes(self) -> set[Ranks]:
        return {self._mesh(param) for param in self._params if is_dtensor(param)}

    def _fsdp_ranks(self, param: Tensor) -> tuple[Ranks, Ranks]:
        """Those that hold its shards, and those that hold copies of this rank's."""
        alone = frozenset({self._rank})
        if (wrapper := self._fsdp.get(param)) is None:
            return self._world, alone
        if not wrapper._handle.uses_sharded_strategy:
            return alone, ranks_of(wrapper.process_group)
        hybrid = getattr(wrapper, "_inter_node_pg", None)
        return ranks_of(wrapper.process_group), ranks_of(hybrid) if hybrid else alone

    @functools.cached_property
    def _has_strangers(self) -> bool:
        """Whether some rank is tied to this one by no mesh and no wrapper."""
        known = [*self._meshes, *(ranks_of(wrapper.process_group) for wrapper in self._ddp)]
        for param in filter(is_flattened, self._params):
            known += self._fsdp_ranks(param)
        return not self._world <= {self._rank}.union(*known)

    def _is_megatron_slice(self, param: Tensor) -> bool:
        """The mark is there even if nothing is split."""
        if not _is_tensor_parallel(param):
            return False
        if megatron := _megatron():
            return bool(megatron.get_tensor_model_parallel_world_size() > 1)
        return self._has_strangers

    def why_not_whole(self, param: Tensor) -> str | None:
        """Why a plain tensor is not one whole tensor of the model, if it is not."""
        if is_flattened(param) and (
            getattr(param, "_is_flat_param", False) or len(self._fsdp_ranks(param)[0]) > 1
        ):
            return "FullyShardedDataParallel has flattened it"
        return "it is a tensor-parallel slice" if self._is_megatron_slice(param) else None

    def why_norm_is_partial(self, group: Ranks | None) -> str | None:
        """Why the norm over these ranks would miss some of the model's gradients, if it would."""
        reached = group or {self._rank}
        if self._zero and not ranks_of(self._zero.process_group) <= reached:
            return "inside ZeroRedundancyOptimizer"
        if any(not self._fsdp_ranks(p)[0] <= reached for p in filter(is_flattened, self._params)):
            return "under FullyShardedDataParallel"
        if any(map(_is_tensor_parallel, self._params)):
            if megatron := _megatron():
                partial = not ranks_of(megatron.get_model_parallel_group()) <= reached
            else:
                partial = group is None and self._has_strangers
            if partial:
                return "on tensor-parallel slices"
        outside = any(self._rank not in mesh for mesh in self._meshes)
        if group is None and self._meshes and (outside or self._has_strangers):
            return "on a device mesh that leaves ranks out"
        return None

    def find_ambiguous(self, group: Ranks) -> Tensor | None:
        """A parameter of which the other ranks of the meshes may hold either copies or other parts.

        Without a norm group it is taken for a copy, and such a group would count it on each.
        """
        peers = group & frozenset().union(*(mesh for mesh in self._meshes if self._rank in mesh))
        for param in self._params if len(peers) > 1 else ():
            mesh = getattr(param, "device_mesh", None)
            is_all_there_is = mesh is not None and mesh._get_root_mesh() is mesh
            if (
                param.requires_grad
                and not is_all_there_is
                and not peers <= self._copies(param, group)
            ):
                return param
        return None

    @functools.cached_property
    def _is_megatron_model(self) -> bool:
        return any(map(self._is_megatron_slice, self._params))

    @functools.cached_property
    def _ddp_copies(self) -> dict[Tensor, Ranks]:
        """An optimizer with only some of a wrapper's parameters may be one rank's share."""
        return {
            param: ranks
            for wrapper, params in self._ddp.items()
            if not self._zero and params <= self._params
            for ranks in [ranks_of(wrapper.process_group)]
            for param in params
        }

    def _copies(self, param: Tensor, group: Ranks) -> Ranks:
        """The ranks whose totals are known to include the same sum for this parameter."""
        if is_dtensor(param):
            return self._mesh(param)
        if is_flattened(param):
            return self._fsdp_ranks(param)[1]
        copies = self._ddp_copies.get(param, frozenset({self._rank}))
        if self._is_megatron_model and not _is_tensor_parallel(param):
            megatron = _megatron()
            copies |= ranks_of(megatron.get_tensor_model_parallel_group()) if megatron else group
        return copies

    def left_to_others(self, group: Ranks) -> set[Tensor]:
        """The parameters that this rank must leave out of the group's total.

        `shared` is Megatron's mark on the second copy of a weight that two stages have in common.
        """
        return {
            param
            for param in self._params
            if getattr(param, "shared", False)
            or min(self._copies(param, group) & group, default=None) != self._rank
        }
