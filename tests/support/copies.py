"""The ways in which users copy an optimizer."""

import copy
import dataclasses
import io
import pickle

import torch

from helpers import clones, params_of


def reopened(checkpoint, **options):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def through_a_file(optimizer, **options):
    return reopened(optimizer.state_dict(), **options)


def by_state_dict(case, optimizer):
    """The constructor names no stage, so that all come from the checkpoint."""
    options = {key: value for key, value in case.options.items() if key != "max_grad_norm"}
    resumed = dataclasses.replace(case, options=options).ours(clones(params_of(optimizer)))
    resumed.load_state_dict(through_a_file(optimizer, map_location="cpu"))
    return resumed


COPIES = {
    "state_dict": by_state_dict,
    "deepcopy": lambda case, optimizer: copy.deepcopy(optimizer),
    "pickle": lambda case, optimizer: pickle.loads(pickle.dumps(optimizer)),
}
