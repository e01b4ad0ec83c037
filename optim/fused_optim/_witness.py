"""A few weights of a schedule-free optimizer, which show after a load which mode a model is in.

They are found again by their z and not by their place, so a rank can choose them without asking the
others, and the model may be sharded in another way when it is loaded.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

# Neighbouring elements: their z, their weights in train mode, and those in eval mode. Or nothing.
Witness = tuple[tuple[float, ...], ...]

# Enough to be unique. Shards mostly begin at a multiple of it, and so do not cut the run.
_LENGTH = 8


def _flat(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().flatten()


def choose(z: Tensor, in_train: Tensor, in_eval: Tensor) -> Witness:
    """Where the modes differ most, if they differ."""
    if not z.numel():
        return ()
    gap, place = _flat(in_train - in_eval).abs().max(0)
    if not gap > 0:
        return ()
    start = int(place) // _LENGTH * _LENGTH
    runs = (_flat(each)[start : start + _LENGTH] for each in (z, in_train, in_eval))
    return tuple(tuple(run.tolist()) for run in runs)


def _starts(z: Tensor, run: tuple[float, ...]) -> Tensor:
    values = torch.tensor(run, dtype=z.dtype, device=z.device)
    starts = (z[: max(len(z) - len(run) + 1, 0)] == values[0]).nonzero().flatten()
    for offset in range(1, len(run)):
        starts = starts[z[starts + offset] == values[offset]]
    return starts


def shows_training(witness: Witness, tensors: Iterable[tuple[Tensor, Tensor]]) -> bool | None:
    """Takes pairs of z and weights. None if the witness is elsewhere, or fits neither mode."""
    if not witness:
        return None
    run, *modes = witness
    found = []
    for z, weights in tensors:
        if len(starts := _starts(_flat(z), run).cpu()):
            found.append(_flat(weights)[starts[:, None] + torch.arange(len(run))].cpu().double())
    if not found:
        return None
    errors = torch.cat(found)[:, None] - torch.tensor(modes, dtype=torch.float64)
    to_train, to_eval = errors.norm(dim=2).amin(0).tolist()
    return to_train < to_eval if 2 * min(to_train, to_eval) < max(to_train, to_eval) else None
