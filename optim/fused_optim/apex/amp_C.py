"""Functions of apex's `amp_C` extension, to be called through `multi_tensor_applier`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_optim._descriptors import op_options
from fused_optim._norms import norms_of
from fused_optim.functional._call import rounding_step

__all__ = ["multi_tensor_adagrad", "multi_tensor_l2norm", "multi_tensor_scale"]

_Lists = Sequence[Sequence[Tensor]]


def _checked(flag: Tensor, tensor_lists: _Lists, *names: str) -> list[list[Tensor]]:
    if not isinstance(flag, Tensor) or flag.numel() != 1:
        raise ValueError(f"fused_optim: the flag must be a tensor of one element, but is {flag!r}")
    if len(tensor_lists) != len(names) or any(isinstance(each, Tensor) for each in tensor_lists):
        raise ValueError(
            f"fused_optim: tensor_lists must be [{', '.join(names)}], each a list of tensors"
        )
    lists = [list(each) for each in tensor_lists]
    if len(set(map(len, lists))) > 1:
        lengths = ", ".join(f"{len(each)} {name}" for each, name in zip(lists, names, strict=True))
        raise ValueError(f"fused_optim: the lists must be equally long, but there are {lengths}")
    return lists


def _norms(tensors: list[Tensor], flag: Tensor) -> Tensor:
    return norms_of(tensors, (tensors[0] if tensors else flag).device)


def _flag_nonfinite(flag: Tensor, values: Tensor) -> None:
    flag.masked_fill_(~values.isfinite().all().to(flag.device), 1)


def _step(
    rule: str,
    params: list[Tensor],
    grads: list[Tensor],
    state: list[Tensor],
    lr: float | Tensor,
    **options: float,
) -> None:
    number, tensors = (0, [lr]) if isinstance(lr, Tensor) else (lr, [])
    values = op_options(rule, lr=number, **options)
    torch.ops.fused_optim.step(rule, params, grads, state, values, tensors, [0] * len(tensors))


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """For `[tensors]`: their joint L2 norm, of shape [1], and each one's norm if `per_tensor`.

    The results are float32, or float64 if a tensor is. Sets the flag if the norm is not finite.
    """
    (tensors,) = _checked(noop_flag, tensor_lists, "tensors")
    norms = _norms(tensors, noop_flag)
    wide = any(dtype.to_real() == torch.float64 for dtype in {tensor.dtype for tensor in tensors})
    dtype = torch.float64 if wide else torch.float32
    total = torch.linalg.vector_norm(norms, dim=0, keepdim=True).to(dtype)
    _flag_nonfinite(noop_flag, total)
    return total, (norms if per_tensor else norms[:0]).to(dtype)


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float | Tensor
) -> None:
    """For `[inputs, outputs]`: `output = input * scale`. Sets the flag for a non-finite input."""
    inputs, outputs = _checked(noop_flag, tensor_lists, "inputs", "outputs")
    norms = _norms(inputs, noop_flag)  # first, since an input may be its own output
    _step("scale", outputs, inputs, [], scale, given_step=1)
    _flag_nonfinite(noop_flag, norms)


def multi_tensor_adagrad(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: float | Tensor,
    epsilon: float,
    mode: int,
    weight_decay: float,
) -> None:
    """For `[grads, params, sums]`: one step of `FusedAdagrad`. Mode 1 is its `adagrad_w_mode`."""
    grads, params, sums = _checked(noop_flag, tensor_lists, "grads", "params", "sums")
    if mode not in (0, 1):
        raise ValueError(f"fused_optim: mode must be 0 (L2) or 1 (decoupled), but is {mode!r}")
    _step(
        "adagrad",
        params,
        grads,
        sums,
        lr,
        eps=epsilon,
        weight_decay=weight_decay,
        decoupled_weight_decay=mode,
        given_step=rounding_step(sums),
    )
