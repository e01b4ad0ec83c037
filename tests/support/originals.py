"""The libraries' own classes that ours follow. Each is imported when a test first asks for it."""

import functools
import importlib

import torch

_PATHS = {
    "AdamW": "timm.optim.adamw.AdamWLegacy",
    "Lion": "timm.optim.Lion",
    "ADOPT": "timm.optim.Adopt",
    "Adan": "timm.optim.Adan",
    "StableAdamW": "optimi.StableAdamW",
    "AdEMAMix": "bitsandbytes.optim.AdEMAMix",
    "Prodigy": "prodigyopt.Prodigy",
    "ScheduleFreeAdamW": "schedulefree.AdamWScheduleFree",
    "ScheduleFreeSGD": "schedulefree.SGDScheduleFree",
}


@functools.cache
def original_class(name):
    module, _, attribute = _PATHS[name].rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def original(name, params, **options):
    """From our arguments, ready to step."""
    if "cautious" in options:
        options["caution"] = options.pop("cautious")
    if name == "StableAdamW":
        options["triton"] = False  # it would choose that even on a CPU
    optimizer = original_class(name)(params, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def towards(targets, params, *others, skip=()):
    """Noisy gradients that keep a direction, without which Prodigy would learn nothing."""
    for index, (target, param) in enumerate(zip(targets, params, strict=True)):
        grad = 0.1 * (param.detach().cpu() - target) + 0.05 * torch.randn_like(target)
        for each in (params, *others):
            each[index].grad = None if index in skip else grad.to(each[index], copy=True)
