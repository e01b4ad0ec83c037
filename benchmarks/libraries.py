"""Peers for the rules that torch lacks, from the libraries that users would otherwise install."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_CLASSES = {
    "AdamW": ["timm.optim.adamw.AdamWLegacy"],  # for caution
    "Lion": ["timm.optim.Lion", "optimi.Lion"],
    "LAMB": ["timm.optim.Lamb"],
    "NovoGrad": ["timm.optim.NvNovoGrad"],
    "ADOPT": ["timm.optim.Adopt"],
    "Adan": ["timm.optim.Adan"],
    "StableAdamW": ["optimi.StableAdamW"],
    "AdEMAMix": ["bitsandbytes.optim.AdEMAMix"],
    "Prodigy": ["prodigyopt.Prodigy"],
    "ScheduleFreeAdamW": ["schedulefree.AdamWScheduleFree"],
    "ScheduleFreeSGD": ["schedulefree.SGDScheduleFree"],
}


def training(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def peers(name: str, options: dict[str, Any]) -> dict[str, Callable[[Any], torch.optim.Optimizer]]:
    """Each path of each class that takes these options, as a function of the parameters."""
    options = {"caution" if key == "cautious" else key: value for key, value in options.items()}
    found: dict[str, Callable[[Any], torch.optim.Optimizer]] = {}
    for path in _CLASSES[name]:
        module, _, attribute = path.rpartition(".")
        cls = getattr(importlib.import_module(module), attribute)
        known, library = inspect.signature(cls).parameters, module.partition(".")[0]
        if not options.keys() <= known.keys():
            continue
        # Kahan's sums would move more bytes than ours, and Triton is a path of its own.
        given = options | dict.fromkeys(known.keys() & {"kahan_sum", "triton"}, False)
        found[library] = partial(cls, **given)
        if "foreach" in known:
            found[f"{library}-loop"] = partial(cls, **given, foreach=False)
            found[library] = partial(cls, **given, foreach=True)
        if "triton" in known and torch.cuda.is_available():
            found[f"{library}-triton"] = partial(cls, **given | {"triton": True})
    return found
