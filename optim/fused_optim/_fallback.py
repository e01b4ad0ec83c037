"""Hands torch's own code the parameters that have no kernels: `differentiable=True`, devices
other than CPU and CUDA, and tensor subclasses that dispatch for themselves."""

from collections.abc import Callable
from typing import Any

import torch

from fused_optim._rule import Group


def torch_step(
    optimizer: torch.optim.Optimizer,
    params: list[tuple[Group, torch.Tensor]],
    own_options: list[str],
) -> Callable[[], None]:
    """A call that steps just `params`. Raises now if torch's code would get them wrong."""
    group, param = params[0]
    reason = (
        "differentiable=True"
        if group.get("differentiable")
        else f"a {type(param).__name__} on {param.device}"
    )
    namesake = next(
        cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim")
    )
    if namesake is torch.optim.Optimizer or own_options:
        lacking = ", ".join(own_options) or type(optimizer).__name__
        raise RuntimeError(
            f"fused_optim: {reason} needs torch's own code, which has no {lacking}. "
            "Nothing was changed."
        )

    groups: dict[int, Group] = {}
    for group, param in params:
        groups.setdefault(id(group), {**group, "params": []})["params"].append(param)
    view: Any = object.__new__(namesake)
    view.__dict__.update(optimizer.__dict__, param_groups=list(groups.values()))
    step: Any = namesake.step  # type: ignore[attr-defined]
    without_hooks = step.__wrapped__ if getattr(step, "hooked", False) else step
    return lambda: without_hooks(view)
