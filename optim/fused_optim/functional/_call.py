"""From torch's lists, one for each kind of state, to one call of the op. All is TorchScript."""

import torch
from torch import Tensor
from torch._jit_internal import is_scripting

from fused_optim import _dtypes
from fused_optim._native import _C
from fused_optim._state import PLAIN_TYPES
from fused_optim.functional._signatures import omitted


def common_options(
    lr: float | Tensor,
    weight_decay: float,
    maximize: bool,
    decoupled_weight_decay: bool = False,
    given_step: int = 0,
) -> dict[str, float | Tensor]:
    """The options that every rule has. Unlike its own, they may be tensors in TorchScript."""
    options: dict[str, float | Tensor] = {"lr": lr, "weight_decay": weight_decay}
    # Each name costs the call time, and one that is left out is 0.
    if decoupled_weight_decay:
        options["decoupled_weight_decay"] = 1.0
    if maximize:
        options["maximize"] = 1.0
    if given_step != 0:
        options["given_step"] = float(given_step)
    return options


def rounding_step(arrays: list[Tensor]) -> int:
    """A `given_step` past the first, for a caller that has no count.

    It seeds the rounding of 16-bit state and so must change, as a version does at every write.
    """
    if len(arrays) == 0 or arrays[0].is_inference():
        return 2
    version: int = torch.ops.aten._version(arrays[0])
    return version + 2


def new_array(param: Tensor, value: float) -> Tensor:
    array = torch.empty_like(param, dtype=_dtypes.default(param))
    (torch.view_as_real(array) if array.is_complex() else array).fill_(value)
    return array


def check_length(name: str, length: int, params: list[Tensor]) -> None:
    if length != len(params):
        raise ValueError(
            f"fused_optim: there are {len(params)} parameters, but {name} has {length} entries"
        )


def _stray_counters(params: list[Tensor], state: list[Tensor], first: int) -> dict[str, list[int]]:
    """The counters that the op would refuse: their places in `state`, by parameter's device."""
    strays: dict[str, list[int]] = {}
    for place in range(first, len(state)):
        param, counter = params[place % len(params)], state[place]
        if (param.is_cuda and counter.is_cpu) or not counter.is_floating_point():
            none: list[int] = []
            strays.setdefault(str(param.device), none).append(place)
    return strays


@torch.jit.unused
def _check_device(param: Tensor) -> None:
    """The op refuses any such parameter too, but cannot say what to call in its place."""
    if torch.compiler.is_compiling() or param.is_meta or type(param) not in PLAIN_TYPES:
        return
    if obstacle := _C.why_no_kernels(param.device):
        raise RuntimeError(
            f"fused_optim has no kernels for {param.device}: {obstacle}. Use the function of the "
            "same name in torch.optim, or a main class such as fused_optim.AdamW, which runs "
            "torch's code there. `python -m fused_optim` shows how to reinstall. Nothing was "
            "changed."
        )


def run(
    rule: str,
    params: list[Tensor],
    grads: list[Tensor],
    arrays: dict[str, list[Tensor]],
    counters: dict[str, list[Tensor]],
    common: dict[str, float | Tensor],
    own: dict[str, float],
    differentiable: bool,
    stochastic_rounding: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """State and options go by the rule's own names, in any order."""
    if differentiable:
        raise ValueError(
            "fused_optim: the kernels run outside autograd; for differentiable=True, "
            "call the function of the same name in torch.optim"
        )
    check_length("grads", len(grads), params)
    if len(params) > 0 and not params[0].is_cpu and not is_scripting():
        _check_device(params[0])
    keys: list[str] = []
    state: list[Tensor] = []
    for lists in [arrays, counters]:
        for key, column in lists.items():
            if len(column) != len(params):  # the name takes time to make
                check_length("the list of " + key, len(column), params)
            keys.append(key)
            state += column

    options: list[float] = []
    tensors: list[Tensor] = []
    positions: list[int] = []
    for position, option in enumerate(common.values()):
        if isinstance(option, float):  # much quicker to tell than a tensor
            options.append(option)
        elif isinstance(option, Tensor):
            tensors.append(option)
            positions.append(position)
            options.append(0.0)
        else:
            options.append(float(option))
    options += list(own.values())
    if omitted() in options:
        raise ValueError("fused_optim: the call lacks a required keyword argument")

    # Torch keeps a GPU parameter's counters on the CPU. They go over and back in one copy each way.
    borrowed: list[tuple[list[Tensor], Tensor]] = []
    for places in _stray_counters(params, state, len(arrays) * len(params)).values():
        device = params[places[0] % len(params)].device
        originals = [state[place] for place in places]
        copies = torch.stack([each.reshape([]) for each in originals]).to(device, torch.float64)
        for index, copy in enumerate(copies.unbind()):
            state[places[index]] = copy
        borrowed.append((originals, copies))

    none: list[int] = []
    torch.ops.fused_optim.step(  # each keyword would cost 0.3 microseconds
        rule,
        params,
        grads,
        state,
        options,
        tensors,
        positions,
        none,  # group_sizes
        none,  # roles
        [float(stochastic_rounding)],
        grad_scale,
        found_inf,
        None,  # grad_norm
        list(common.keys()) + list(own.keys()),
        keys,
        ["stochastic_rounding"],
    )
    for originals, copies in borrowed:
        for index, value in enumerate(copies.cpu().unbind()):
            originals[index].copy_(value)
