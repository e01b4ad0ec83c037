"""Hands torch's own code the parameters that have no kernels: `differentiable=True`, devices
that this build does not serve, and tensor subclasses that dispatch for themselves."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fused_optim import _offload
from fused_optim._kinds import namesake_of
from fused_optim._native import _C
from fused_optim._options import WithOptions
from fused_optim._rule import Group
from fused_optim._state import PLAIN_TYPES, local


def _obstacle(group: Group, param: torch.Tensor) -> str | None:
    """Why there are no kernels for a parameter's device, if nothing else keeps it from them."""
    if group.get("differentiable") or param.is_meta or type(local(param)) not in PLAIN_TYPES:
        return None
    return _C.why_no_kernels(param.device)


@functools.cache
def _warn_once(device_type: str, obstacle: str) -> None:
    warnings.warn(
        f"fused_optim has no kernels for this {device_type} device: {obstacle}. torch's own code "
        "steps the parameters there. `python -m fused_optim` shows how to reinstall.",
        stacklevel=2,
    )


def torch_steps(
    optimizer: WithOptions, params: list[tuple[Group, torch.Tensor]]
) -> list[Callable[[], None]]:
    """Calls that step just `params`. Raises now if torch's code would get them wrong."""
    shares: dict[WithOptions, list[tuple[Group, torch.Tensor]]] = {}
    for group, param in params:
        shares.setdefault(optimizer._member_of(group), []).append((group, param))
    return [_torch_step(member, share) for member, share in shares.items()]


def _torch_step(
    optimizer: WithOptions, params: list[tuple[Group, torch.Tensor]]
) -> Callable[[], None]:
    own_options = {key: None for group, _ in params for key in optimizer._beyond_torch(group)}
    if not any(_offload.applies(group, param) for group, param in params):
        own_options.pop("offload", None)
    group, param = params[0]
    reason = (
        "differentiable=True"
        if group.get("differentiable")
        else f"a {type(param).__name__} on {param.device}"
    )
    namesake = namesake_of(type(optimizer))
    if namesake is torch.optim.Optimizer or own_options:
        lacking = ", ".join(own_options) or type(optimizer).__name__
        obstacle = _obstacle(group, param)
        why = f"fused_optim has no kernels for that device: {obstacle}. " if obstacle else ""
        raise RuntimeError(
            f"fused_optim: {reason} needs torch's own code, which has no {lacking}. {why}"
            "Nothing was changed."
        )
    for group, param in {param.device: (group, param) for group, param in params}.values():
        if obstacle := _obstacle(group, param):
            _warn_once(param.device.type, obstacle)

    groups: dict[int, Group] = {}
    for group, param in params:
        groups.setdefault(id(group), {**group, "params": []})["params"].append(param)
    view: Any = object.__new__(namesake)
    view.__dict__.update(optimizer.__dict__, param_groups=list(groups.values()))
    step: Any = namesake.step  # type: ignore[attr-defined]
    without_hooks = step.__wrapped__ if getattr(step, "hooked", False) else step
    return lambda: without_hooks(view)
