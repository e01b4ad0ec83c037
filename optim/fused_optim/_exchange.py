"""Deals sharded matrices out among their ranks, so that each is whole on one of them, and back.

There is one all-to-all for each dimension of the mesh that cuts the matrices. Each undoes that cut,
and leaves every rank a share of the matrices that it had.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

# If gloo's thread were the last to hold a collective's tensors, it would need the interpreter to
# free them. After a script's last step that is shutting down, and the process would abort.
_last_on_cpu: list[Any] = []


def where_group_works(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """NCCL takes no CPU tensors, which offloaded shards give, and a rank with no gradients."""
    places = group._device_types
    fits = any(place.type == tensor.device.type for place in places)
    return tensor if fits else tensor.to(places[0])


class _Round(NamedTuple):
    """One all-to-all. Shapes leave out the first dimension, which counts matrices."""

    group: dist.ProcessGroup
    rank: int
    dim: int  # of the tensors, where 0 counts matrices
    joined: list[int]  # a matrix's shape after it
    sizes: list[int]  # that each rank holds of `dim` before it
    packed: int  # each rank holds a piece of each of so many equal parts of `dim`
    counts: list[int]  # of matrices that each rank holds after it

    def shape(self, count: int, size: int) -> list[int]:
        return [count, *self.joined[: self.dim - 1], size, *self.joined[self.dim :]]

    def send(self, shards: Tensor, forward: bool) -> Tensor:
        """Between this rank's shards of all matrices, and all ranks' shards of its own, flat."""
        by_owner = [math.prod(self.shape(count, self.sizes[self.rank])) for count in self.counts]
        by_holder = [math.prod(self.shape(self.counts[self.rank], size)) for size in self.sizes]
        sent, received = (by_owner, by_holder) if forward else (by_holder, by_owner)
        own = where_group_works(shards.flatten(), self.group)
        out = own.new_empty(sum(received))
        work: Any = dist.all_to_all_single(out, own, received, sent, self.group, True)
        work.wait()
        _last_on_cpu[:] = [work] if out.is_cpu else []
        return out.to(shards.device)

    def reordered(self, matrices: Tensor, forward: bool) -> Tensor:
        """Between the order of the ranks, and that of the packed parts."""
        if self.packed == 1:
            return matrices
        sizes = [len(self.sizes), self.packed][:: 1 if forward else -1]
        inner = self.joined[self.dim - 1] // math.prod(sizes)
        parts: Tensor = matrices.unflatten(self.dim, [*sizes, inner]).transpose(
            self.dim, self.dim + 1
        )
        return parts.contiguous().view(matrices.shape)

    def pieces(self, flat: Tensor) -> list[Tensor]:
        shapes = [self.shape(self.counts[self.rank], size) for size in self.sizes]
        parts = flat.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class Exchange:
    """For `count` matrices that are sharded as the dimensions of `param` from `first_dim` on.

    `turn` matrices were dealt before, so the ranks that get one more than the others take turns.
    """

    def __init__(
        self, param: DTensor, first_dim: int, one_per_row: bool, count: int, turn: int
    ) -> None:
        mesh = param.device_mesh
        shape = [param.size(first_dim)] if one_per_row else list(param.shape[first_dim:])
        cuts: list[tuple[dist.ProcessGroup, int, int, list[int], list[int], int]] = []
        is_even = True
        for mesh_dim, dim in cuts_in_order(param):
            if dim >= first_dim:
                rank, ranks = mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim)
                sizes = _chunk_sizes(shape[dim - first_dim], ranks)
                factor = getattr(param.placements[mesh_dim], "split_factor", 1)
                earlier = math.prod(len(cut[4]) for cut in cuts if cut[2] == dim - first_dim + 1)
                group, packed = mesh.get_group(mesh_dim), max(1, factor // earlier)
                cuts.append((group, rank, dim - first_dim + 1, [*shape], sizes, packed))
                is_even &= packed == 1 or shape[dim - first_dim] % (ranks * packed) == 0
                shape[dim - first_dim] = sizes[rank]
        local = param._local_tensor.shape[first_dim:]
        if not one_per_row and not (is_even and math.prod(local) == math.prod(shape)):
            raise RuntimeError(
                f"fused_optim: a parameter placed as {param.placements} has a shard of shape "
                f"{list(local)}, and Muon cannot tell where that lies in the whole. Pad it."
            )
        self._rounds = []
        for group, rank, dim, joined, sizes, packed in reversed(cuts):
            ranks = len(sizes)
            counts = [len(range((other - turn) % ranks, count, ranks)) for other in range(ranks)]
            self._rounds.append(_Round(group, rank, dim, joined, sizes, packed, counts))
            count, turn = counts[rank], len(range(rank, turn, ranks))

    def gather(self, shards: Tensor) -> Tensor:
        """The matrices that this rank gets, whole, each as one row."""
        for each in self._rounds:
            shards = torch.cat(each.pieces(each.send(shards, forward=True)), each.dim)
            shards = each.reordered(shards, forward=True)
        return shards.flatten(1)

    def scatter(self, whole: Tensor, shards: Tensor) -> None:
        for each in reversed(self._rounds):
            whole = whole.view(each.counts[each.rank], *each.joined)
            parts = each.reordered(whole, forward=False).split(each.sizes, each.dim)
            flat = whole.new_empty(whole.numel())
            for piece, part in zip(each.pieces(flat), parts, strict=True):
                piece.copy_(part)
            whole = each.send(flat, forward=False)
        shards.copy_(whole.view_as(shards))


def _chunk_sizes(size: int, ranks: int) -> list[int]:
    """As torch.chunk cuts, with zeros for the ranks that it leaves out."""
    most = -(-size // ranks)
    return [max(0, min(most, size - rank * most)) for rank in range(ranks)]


def cuts_in_order(param: DTensor) -> list[tuple[int, int]]:
    """Pairs of a mesh's dimension and the tensor's dimension that it cuts, from the first cut on.

    FSDP2 cuts what tensor parallelism has left, and marks that by a `split_factor`. A larger factor
    than the earlier cuts explain marks a packed weight, of whose parts each rank has a piece.
    """
    placements: tuple[Any, ...] = param.placements
    cutting = [
        mesh_dim
        for mesh_dim, placement in enumerate(placements)
        if not placement.is_replicate() and param.device_mesh.size(mesh_dim) > 1
    ]
    strided = [each for each in cutting if hasattr(placements[each], "split_factor")]
    cutting = [each for each in cutting if each not in strided] + strided[::-1]
    return [(mesh_dim, placements[mesh_dim].dim % param.dim()) for mesh_dim in cutting]
