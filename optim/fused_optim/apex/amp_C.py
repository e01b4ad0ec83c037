"""Functions of apex's `amp_C` extension, to be called through `multi_tensor_applier`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_optim import _dtypes
from fused_optim._norms import joint_norm, norms_of
from fused_optim.functional._call import rounding_step

__all__ = [
    "multi_tensor_adagrad",
    "multi_tensor_adam",
    "multi_tensor_axpby",
    "multi_tensor_l2norm",
    "multi_tensor_lamb",
    "multi_tensor_novograd",
    "multi_tensor_scale",
    "multi_tensor_sgd",
]

_Lists = Sequence[Sequence[Tensor]]
_WITH_MOMENTS = ("grads", "params", "exp_avgs", "exp_avg_sqs")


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


def _device(tensors: list[Tensor], flag: Tensor) -> torch.device:
    return (tensors[0] if tensors else flag).device


def _flag_nonfinite(flag: Tensor, norm: Tensor) -> None:
    """The difference is 0 or NaN. `isfinite` takes four operations."""
    flag.logical_or_((norm - norm).to(flag.device).view_as(flag))


def _check_shapes(**lists: list[Tensor]) -> None:
    for index, tensors in enumerate(zip(*lists.values(), strict=True)):
        if len({tensor.shape for tensor in tensors}) > 1:
            shapes = ", ".join(
                f"{name}[{index}] {list(lists[name][index].shape)}" for name in lists
            )
            raise ValueError(f"fused_optim: these must have one shape: {shapes}")


def _mode(mode: int) -> bool:
    if mode not in (0, 1):
        raise ValueError(f"fused_optim: mode must be 0 or 1, but is {mode!r}")
    return bool(mode)


def _count(step: int | Tensor) -> int | Tensor:
    if not isinstance(step, Tensor) and not step >= 1:
        raise ValueError(f"fused_optim: step counts this call, from 1, but is {step!r}")
    return step


def _step(
    rule: str,
    params: list[Tensor],
    grads: list[Tensor],
    state: dict[str, list[Tensor]],
    options: dict[str, float | Tensor],
    *,
    has_count: bool = False,
    divisor: Tensor | None = None,
    skip: Tensor | None = None,
) -> None:
    """`state` and `options` go by the rule's own names. A count seeds stochastic rounding."""
    places = [place for place, value in enumerate(options.values()) if isinstance(value, Tensor)]
    values = list(options.values())
    torch.ops.fused_optim.step(
        rule,
        params,
        grads,
        [tensor for column in state.values() for tensor in column],
        [0.0 if isinstance(value, Tensor) else float(value) for value in values],
        [values[place] for place in places],
        places,
        stages=[1.0, float(has_count)],
        option_names=list(options),
        state_keys=list(state),
        stage_names=["keep_grads", "stochastic_rounding"],
        grad_scale=divisor,
        found_inf=skip,
    )


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """For `[tensors]`: their joint L2 norm, of shape [1], and each one's norm if `per_tensor`.

    The results are float32, or float64 if a tensor is. Sets the flag if the norm is not finite.
    """
    (tensors,) = _checked(noop_flag, tensor_lists, "tensors")
    wide = any(dtype.to_real() == torch.float64 for dtype in {tensor.dtype for tensor in tensors})
    dtype = torch.float64 if wide else torch.float32
    if per_tensor:
        norms = norms_of(tensors, _device(tensors, noop_flag))
        total, norms = torch.linalg.vector_norm(norms).to(dtype), norms.to(dtype)
    else:
        total = joint_norm(tensors, _device(tensors, noop_flag)).to(dtype)
        norms = total.new_empty(0)
    _flag_nonfinite(noop_flag, total)
    return total.view(1), norms


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float | Tensor
) -> None:
    """For `[inputs, outputs]`: `output = input * scale`. Sets the flag for a non-finite input."""
    inputs, outputs = _checked(noop_flag, tensor_lists, "inputs", "outputs")
    norm = joint_norm(inputs, _device(inputs, noop_flag))  # first: an input may be its own output
    _step("scale", outputs, inputs, {}, {"lr": scale, "given_step": 1})
    _flag_nonfinite(noop_flag, norm)


@torch.no_grad()
def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, a: float, b: float, arg_to_check: int
) -> None:
    """For `[xs, ys, outputs]`: `output = a * x + b * y`, computed in at least fp32.

    Sets the flag for a non-finite value in `xs` if `arg_to_check` is 0, `ys` if 1, and both if -1.
    """
    xs, ys, outputs = _checked(noop_flag, tensor_lists, "xs", "ys", "outputs")
    _check_shapes(xs=xs, ys=ys, outputs=outputs)
    if (watched := {0: xs, 1: ys, -1: xs + ys}.get(arg_to_check)) is None:
        raise ValueError(f"fused_optim: arg_to_check must be 0, 1 or -1, but is {arg_to_check!r}")
    if not outputs:
        return
    norm = joint_norm(watched, _device(watched, noop_flag))
    sums = [x.to(_dtypes.wide(x), copy=True) for x in xs]  # an output may be either input
    torch._foreach_mul_(sums, a)
    torch._foreach_add_(sums, ys, alpha=b)
    torch._foreach_copy_(outputs, sums)
    _flag_nonfinite(noop_flag, norm)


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
    options = dict(
        lr=lr,
        eps=epsilon,
        weight_decay=weight_decay,
        decoupled_weight_decay=_mode(mode),
        given_step=rounding_step(sums),
    )
    _step("adagrad", params, grads, {"sum": sums}, options)


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int | Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """For `[grads, params, exp_avgs, exp_avg_sqs]`: one step of `FusedAdam`, whose `adam_w_mode`
    is `mode`."""
    grads, params, first, second = _checked(noop_flag, tensor_lists, *_WITH_MOMENTS)
    options = dict(
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        eps=epsilon,
        given_step=_count(step),
        decoupled_weight_decay=_mode(mode),
        no_bias_correction=not bias_correction,
        weight_decay=weight_decay,
    )
    _step("adam", params, grads, {"exp_avg": first, "exp_avg_sq": second}, options, has_count=True)


def multi_tensor_lamb(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int | Tensor,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = False,
) -> None:
    """For `[grads, params, exp_avgs, exp_avg_sqs]`: one step of `FusedLAMB`, whose `adam_w_mode`
    is `mode`. It clips by the norm that it is given."""
    grads, params, first, second = _checked(noop_flag, tensor_lists, *_WITH_MOMENTS)
    if not max_grad_norm > 0:
        raise ValueError(f"fused_optim: max_grad_norm must be above 0, but is {max_grad_norm!r}")
    options = dict(
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        eps=epsilon,
        given_step=_count(step),
        bias_correction=bias_correction,
        decay=weight_decay,
        grad_averaging=grad_averaging,
        adam_w_mode=_mode(mode),
        use_nvlamb=bool(use_nvlamb),
    )
    state = {"exp_avg": first, "exp_avg_sq": second}
    excess = (torch.as_tensor(global_grad_norm) / max_grad_norm).clamp(min=1)
    _step("lamb", params, grads, state, options, has_count=True, divisor=excess)


def multi_tensor_novograd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    grad_norms: Tensor,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int | Tensor,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    norm_type: int,
) -> None:
    """For `[grads, params, exp_avgs]`: one step of `FusedNovoGrad`. Mode 0 is `reg_inside_moment`.

    `grad_norms` holds each tensor's running norm, and is updated. The caller gives it its start.
    """
    grads, params, first = _checked(noop_flag, tensor_lists, "grads", "params", "exp_avgs")
    if not isinstance(grad_norms, Tensor) or grad_norms.shape != (len(params),):
        raise ValueError(f"fused_optim: grad_norms must be a vector of {len(params)} norms")
    if norm_type not in (0, 2):
        raise ValueError(f"fused_optim: norm_type must be 0 or 2, but is {norm_type!r}")
    options = dict(
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        eps=epsilon,
        given_step=_count(step),
        bias_correction=bias_correction,
        decay=weight_decay,
        grad_averaging=grad_averaging,
        reg_inside_moment=not _mode(mode),
        norm_type=norm_type,
        init_zero=True,
    )
    state = {"exp_avg": first, "exp_avg_norm": list(grad_norms.unbind())}
    _step("novograd", params, grads, state, options, has_count=True)


def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float | Tensor,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float = 1.0,
) -> None:
    """For `[grads, params, buffers]`: one step of `FusedSGD` on `grad * scale`, unless the flag is
    set. A fourth list receives copies of the new parameters, in its own dtype."""
    names = ("grads", "params", "buffers", "copies")[: 4 if len(tensor_lists) == 4 else 3]
    grads, params, buffers, *rest = _checked(noop_flag, tensor_lists, *names)
    for copies in rest:
        _check_shapes(params=params, copies=copies)
    options = dict(
        lr=lr,
        weight_decay=wd,
        momentum=momentum,
        dampening=dampening,
        nesterov=nesterov,
        decoupled_weight_decay=wd_after_momentum,
        given_step=1 if first_run else rounding_step(buffers),
    )
    state = {"momentum_buffer": buffers} if momentum else {}
    divisor = (
        None if scale == 1 else noop_flag.new_full((), scale, dtype=torch.float64).reciprocal()
    )
    _step("sgd", params, grads, state, options, divisor=divisor, skip=noop_flag)
    for copies in rest:
        _step("scale", copies, params, {}, {"lr": 1, "given_step": 1}, skip=noop_flag)
