from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim import _dtypes
from fused_optim._engine import Commit
from fused_optim._optimizers.lamb import OWN_DECAY
from fused_optim._rule import COUNTED, Group, Rule, constant
from fused_optim._state import Batch, State
from fused_optim.apex import amp_C
from fused_optim.apex._base import (
    CountingOptimizer,
    ExtrasWithMasters,
    States,
    counted_rule,
    load_error,
    refuse_amsgrad,
)

_NORM = "exp_avg_norm"


class FusedNovoGrad(CountingOptimizer):
    """apex's `FusedNovoGrad`: `fused_optim.NovoGrad`, which describes the options, with one count
    for each group. `set_grad_none` says whether `zero_grad()` removes the gradients or zeroes them.

    Each parameter's state holds its running norm. A checkpoint holds them as apex does, in the
    group's `exp_avg_sq`: one vector for the 16-bit parameters, and one for the others.
    """

    _modes = ("moment_mode",)
    _marked: set[Tensor] | None  # None until they have been looked for
    multi_tensor_novograd = staticmethod(amp_C.multi_tensor_novograd)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        **extras: Unpack[ExtrasWithMasters],
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        self.moment_mode = int(not reg_inside_moment)
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            norm_type=norm_type,
            init_zero=init_zero,
        )
        super().__init__(params, defaults, set_grad_none, extras)

    @staticmethod
    def _make_rule(moment_mode: bool) -> Rule:
        mode = {"reg_inside_moment": constant(not moment_mode)}
        return counted_rule("novograd", OWN_DECAY | mode)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            norm_type = (self.defaults | param_group)["norm_type"]
            if norm_type not in (0, 2):
                raise ValueError(f"norm_type must be 2, or 0 for the maximum, but is {norm_type}")
        super().add_param_group(param_group)
        # A flattened checkpoint gives back only the keys that the group has.
        param_group["exp_avg_sq"] = None

    # The kernel starts the norms at the group's first step. A parameter that has no gradient until
    # later gets its start here: as its state is made, or, if distributed checkpointing made that
    # early, by the mark of a norm of -0.0, which no update leaves and every checkpoint keeps.

    def _completed(self, group: Group, param: Tensor, keys: list[str], batch: Batch) -> State:
        state = super()._completed(group, param, keys, batch)
        if _NORM not in self.state.get(param, ()):
            _start_if_late(group, param, state[_NORM])
        return state

    def _count_empty_step(self, group: Group, state: State) -> None:
        state[_NORM].fill_(-0.0)
        self._unwrapped()._marked = None

    def _step_groups(self, holder: Any, commits: Sequence[Commit] = ()) -> None:
        if (marked := self._marked) is None:
            marked = self._unwrapped()._marked = self._find_marked()
        if marked and (due := {param for param in marked if param.grad is not None}):
            for group in holder.param_groups:
                for param in due.intersection(group["params"]):
                    if (norm := self.state.get(param, {}).get(_NORM)) is not None:
                        _start_if_late(group, param, norm)
                    marked.remove(param)
        super()._step_groups(holder, commits)

    def _find_marked(self) -> set[Tensor]:
        params = (param for group in self.param_groups for param in group["params"])
        norms = {param: self.state.get(param, {}).get(_NORM) for param in params}
        return {param for param, norm in norms.items() if norm is not None and norm.signbit()}

    def _fresh_attributes(self) -> dict[str, Any]:
        return super()._fresh_attributes() | {"_marked": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._marked = None

    def _take_modes(self, saved: Group) -> Iterator[tuple[str, object, object]]:
        if "reg_inside_moment" in saved:
            yield "reg_inside_moment", saved.pop("reg_inside_moment"), not self.moment_mode

    def _to_apex(self, saved: Group, states: States) -> None:
        if not self.state:
            saved.pop("exp_avg_sq", None)
            return
        device = states[0][0].device if states else None
        saved["exp_avg_sq"] = [
            torch.stack([state.pop(_NORM).to(device) for _, state in part])
            if part
            else torch.zeros(0, dtype=torch.float32, device=device)
            for part in _by_width(states)
        ]

    def _from_apex(self, group: Group, saved: Group, states: States) -> None:
        super()._from_apex(group, saved, states)
        vectors, saved["exp_avg_sq"] = saved.get("exp_avg_sq"), None
        if vectors is None:
            return
        parts = _by_width(states)
        shapes = [[len(part)] for part in parts]
        if [list(getattr(vector, "shape", ())) for vector in vectors] != shapes:
            raise load_error(
                f"a group's 'exp_avg_sq' must be two vectors, of {len(parts[0])} norms for its "
                f"16-bit parameters and {len(parts[1])} for the others"
            )
        for part, vector in zip(parts, vectors, strict=True):
            for (param, state), norm in zip(part, vector, strict=True):
                state[_NORM] = norm.to(_dtypes.wide(param).to_real())


def _start_if_late(group: Group, param: Tensor, norm: Tensor) -> None:
    late = group.get("step", 0) > (COUNTED in group)
    if late and not group["init_zero"] and param.grad is not None and param.grad.numel():
        grad = param.grad.detach().to_dense().to(_dtypes.wide(param)).resolve_conj()
        reals = torch.view_as_real(grad) if grad.is_complex() else grad
        norm.copy_(torch.linalg.vector_norm(reals, group["norm_type"] or inf))


def _by_width(states: States) -> tuple[States, States]:
    return (
        [(param, state) for param, state in states if param.itemsize == 2],
        [(param, state) for param, state in states if param.itemsize != 2],
    )
