"""`torch.nn.utils.clip_grad_norm_`, on the optimizers' kernels."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fused_optim._backward import refuse_stepped_in_backward
from fused_optim._descriptors import describe, op_options, op_stages
from fused_optim._native import _C
from fused_optim._ranks import refuse_partial_clipping

_IN_PLACE = op_options("scale", lr=1, given_step=1, in_place=True)
_FACTOR = describe("scale").options.index("lr")


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients in place so that their norm is at most `max_norm`, and returns that norm
    as it was before.

    The L2 norm does not overflow for large finite gradients, and gradients within the limit are
    only read. `foreach` has no effect on CPU and CUDA tensors. An optimizer's `max_grad_norm` is
    faster still, since it needs no pass to write.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    grads = [grad for grad in (param.grad for param in parameters) if grad is not None]
    compiling = torch.compiler.is_compiling()
    if not (compiling and grads):
        refuse_partial_clipping(parameters)
        if len(grads) < len(parameters):
            refuse_stepped_in_backward(parameters)
    # A compiler fuses torch's operations itself, and could not trace the handling of an overlap.
    if compiling or not _are_plain(grads):
        # Torch 2.11 takes no norm of a sparse tensor.
        values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm: Tensor = torch.nn.utils.get_total_norm(values, norm_type, error_if_nonfinite, foreach)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach)
        return norm

    if float(norm_type) != 2 or not max_norm > 0:
        with torch.no_grad():
            norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite)
        factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1)
        _scale(parameters, grads, option_tensors=[factor], option_positions=[_FACTOR])
        return norm

    norm = torch.empty((), dtype=torch.float64, device=grads[0].device)
    stages = op_stages(max_grad_norm=float(max_norm), skip_nonfinite=error_if_nonfinite)
    _scale(parameters, grads, option_tensors=[], stages=stages, grad_norm=norm)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            "The total norm of order 2.0 for gradients from `parameters` is non-finite, so it "
            "cannot be clipped. The gradients were not changed."
        )
    return norm.to(functools.reduce(torch.promote_types, {grad.dtype for grad in grads}).to_real())


def _are_plain(grads: list[Tensor]) -> bool:
    kinds = {(type(grad), grad.layout, None if grad.is_cpu else grad.device) for grad in grads}
    return bool(kinds) and all(
        cls is Tensor and layout is torch.strided and not (gpu and _C.why_no_kernels(gpu))
        for cls, layout, gpu in kinds
    )


def _scale(parameters: list[Tensor], grads: list[Tensor], **arguments: Any) -> None:
    try:
        torch.ops.fused_optim.step("scale", grads, grads, [], _IN_PLACE, **arguments)
    except _C.OverlapError:
        # Autograd can give two parameters the same memory for their gradients. Scaling it once for
        # each would be wrong, so each gets its own.
        copies = {param: param.grad.clone() for param in parameters if param.grad is not None}
        grads = list(copies.values())
        torch.ops.fused_optim.step("scale", grads, grads, [], _IN_PLACE, **arguments)
        for param, grad in copies.items():
            param.grad = grad
