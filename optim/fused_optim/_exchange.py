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


class _Round(NamedTuple):
    """One all-to-all. Shapes leave out the first dimension, which counts matrices."""

    group: dist.ProcessGroup
    rank: int
    dim: int  # of the tensors, where 0 counts matrices
    joined: list[int]  # a matrix's shape after it
    sizes: list[int]  # that each rank holds of `dim` before it
    counts: list[int]  # of matrices that each rank holds after it

    def shape(self, count: int, size: int) -> list[int]:
        return [count, *self.joined[: self.dim - 1], size, *self.joined[self.dim :]]

    def send(self, shards: Tensor, forward: bool) -> Tensor:
        """Between this rank's shards of all matrices, and all ranks' shards of its own, flat."""
        by_owner = [math.prod(self.shape(count, self.sizes[self.rank])) for count in self.counts]
        by_holder = [math.prod(self.shape(self.counts[self.rank], size)) for size in self.sizes]
        sent, received = (by_owner, by_holder) if forward else (by_holder, by_owner)
        out = shards.new_empty(sum(received))
        work = dist.all_to_all_single(out, shards.flatten(), received, sent, self.group, True)
        work.wait()
        _last_on_cpu[:] = [work] if out.is_cpu else []
        return out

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
        cuts = []
        for mesh_dim, dim in cuts_in_order(param):
            if dim >= first_dim:
                rank, ranks = mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim)
                sizes = _chunk_sizes(shape[dim - first_dim], ranks)
                cuts.append((mesh.get_group(mesh_dim), rank, dim - first_dim + 1, [*shape], sizes))
                shape[dim - first_dim] = sizes[rank]
        local = param._local_tensor.shape[first_dim:]
        if not one_per_row and math.prod(local) != math.prod(shape):
            raise RuntimeError(
                f"fused_optim: a parameter placed as {param.placements} has a shard of shape "
                f"{list(local)}, where an even cut gives {shape}. Muon cannot join such shards."
            )
        self._rounds = []
        for group, rank, dim, joined, sizes in reversed(cuts):
            ranks = len(sizes)
            counts = [len(range((other - turn) % ranks, count, ranks)) for other in range(ranks)]
            self._rounds.append(_Round(group, rank, dim, joined, sizes, counts))
            count, turn = counts[rank], len(range(rank, turn, ranks))

    def gather(self, shards: Tensor) -> Tensor:
        """The matrices that this rank gets, whole, each as one row."""
        for each in self._rounds:
            shards = torch.cat(each.pieces(each.send(shards, forward=True)), each.dim)
        return shards.flatten(1)

    def scatter(self, whole: Tensor, shards: Tensor) -> None:
        for each in reversed(self._rounds):
            parts = whole.view(each.counts[each.rank], *each.joined).split(each.sizes, each.dim)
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

    FSDP2 cuts what tensor parallelism has left, and marks that by a `split_factor`.
    """
    placements: tuple[Any, ...] = param.placements
    cutting = [
        mesh_dim
        for mesh_dim, placement in enumerate(placements)
        if not placement.is_replicate() and param.device_mesh.size(mesh_dim) > 1
    ]
    cutting.sort(key=lambda mesh_dim: getattr(placements[mesh_dim], "split_factor", 1))
    return [(mesh_dim, placements[mesh_dim].dim % param.dim()) for mesh_dim in cutting]
