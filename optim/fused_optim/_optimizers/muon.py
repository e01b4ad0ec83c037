import functools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim import _arrays
from fused_optim._engine import FusedOptimizer
from fused_optim._options import Options
from fused_optim._rule import Group, Rule, Source, constant, optional

Triple = tuple[float, float, float]
Coefficients = Triple | Sequence[Triple] | Literal["polar_express"]
RowSplits = int | Sequence[int] | None

QUINTIC = (3.4445, -4.7750, 2.0315)
_ADJUSTMENTS = {None: 0, "original": 0, "match_rms_adamw": 1, "spectral_unclamped": 2}
_MATRICES = {None: 0, "stacked": 1, "flattened": 2}
_MOMENTS = "second_momentum_buffer"
_DEFAULT_FORMAT, _BF16 = 0, 2

# Amsel et al., 2025, "The Polar Express". Each but the last, which repeats, takes its argument a
# little smaller, so that rounding cannot push a singular value past the range that it was made for.
_SAFETY = 1.05
_POLAR_EXPRESS = (
    *(
        value / _SAFETY ** (2 * power + 1)
        for triple in (
            (8.28721201814563, -23.595886519098837, 17.300387312530933),
            (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
            (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
            (3.3184196573706015, -2.488488024314874, 0.51004894012372),
            (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
            (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
            (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
        )
        for power, value in enumerate(triple)
    ),
    *(1.875, -1.25, 0.375),
)


def _adjustment(group: Group) -> int:
    if (name := group["adjust_lr_fn"]) not in _ADJUSTMENTS:
        raise ValueError(f"Adjust learning rate function {name} is not supported")
    return _ADJUSTMENTS[name]


def _matrices(group: Group) -> int:
    if (name := group.get("matrices")) not in _MATRICES:
        raise ValueError(f"matrices must be 'stacked', 'flattened' or None, but is {name!r}")
    return _MATRICES[name]


def _coefficients(group: Group) -> Sequence[float]:
    given = group["ns_coefficients"]
    if isinstance(given, str):
        if given != "polar_express":
            raise ValueError(f"The only named ns_coefficients are 'polar_express', not {given!r}")
        return _POLAR_EXPRESS
    triples = given if len(given) and isinstance(given[0], Sequence) else [given]
    if any(len(triple) != 3 for triple in triples):
        raise ValueError("Coefficients must be a tuple of exactly 3 values")
    if triples is given and len(given) != group["ns_steps"]:
        raise ValueError(
            f"ns_coefficients has {len(given)} triples, but ns_steps is {group['ns_steps']}"
        )
    return [float(value) for triple in triples for value in triple]


def _row_splits(group: Group) -> Sequence[int]:
    if (splits := group.get("row_splits")) is None:
        return ()
    sizes = [splits] if isinstance(splits, Integral) else splits
    lists_one = sizes is splits and isinstance(sizes, Sequence) and len(sizes) < 2
    if lists_one or not (
        isinstance(sizes, Sequence) and all(isinstance(x, Integral) and int(x) > 0 for x in sizes)
    ):
        raise ValueError(
            "row_splits must be a number of equal parts, or the rows of two or more parts, "
            f"but is {splits!r}"
        )
    return [int(size) for size in sizes]


@functools.cache
def _cpu_has_bf16_units() -> bool:
    """That oneDNN may use. Without them, products are many times as fast in fp32."""
    has_units = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(has_units and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _lists(group: Group) -> tuple[Sequence[float], ...]:
    """On a GPU that was told to add in fp16, only bf16 still adds in fp32."""
    in_bf16 = _cpu_has_bf16_units(), torch.backends.cuda.matmul.allow_fp16_accumulation
    formats = [_BF16 if each else _DEFAULT_FORMAT for each in in_bf16]
    return _coefficients(group), _row_splits(group), formats


class Muon(FusedOptimizer, torch.optim.Muon):
    """`torch.optim.Muon`, fused. `MuonAdamW` trains a whole model with it.

    Args:
        ns_coefficients: one triple, or a triple for each step, or "polar_express".
        matrices: what a weight of more than two dimensions is. "stacked" has a matrix in its last
            two, as experts do. "flattened" is one matrix with a row for each index of its first,
            as a convolution is.
        row_splits: for a weight that is several matrices one above the other, such as Q, K and V:
            their number if they are equal, or else the rows of each.
        row_beta: turns on NorMuon (Li et al., 2025), which divides each row of the update by the
            root of a moving average of its mean square, and then restores the update's norm.
    """

    _rule = Rule(
        "muon",
        {
            "decoupled_weight_decay": constant(True),
            "maximize": constant(False),
            **dict.fromkeys("abc", constant(0)),  # they come as a list
            "adjust_lr": Source(_adjustment),
            "matrices": Source(_matrices),
            "row_beta": optional("row_beta"),
        },
        added=frozenset({"step"}),
        lists=_lists,
    )
    _own_keys = ("matrices", "row_splits", "row_beta")
    _takes_complex = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        matrices: Literal["stacked", "flattened"] | None = None,
        row_splits: RowSplits = None,
        row_beta: float | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {"matrices": matrices, "row_splits": _plain(row_splits), "row_beta": row_beta}
        _check_group(own)
        # Torch's class checks the arguments, but would refuse all weights that are not matrices.
        arguments: Any = (momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn)
        super().__init__([{"params": []}], lr, weight_decay, *arguments)
        torch.optim.Optimizer.__init__(self, params, self.defaults)
        self._set_options(options, fused=fused, capturable=capturable, **own)
        for group in self.param_groups:
            for param in group["params"]:
                if param.dim() < 2 or (param.dim() > 2 and not group.get("matrices")):
                    raise ValueError(
                        "Muon only supports 2D parameters whereas we found a parameter with size: "
                        f"{param.size()}. MuonAdamW takes a whole model, and `matrices` says how "
                        "to read more dimensions."
                    )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _check_group(param_group)
        super().add_param_group(param_group)
        for key in param_group.keys() & {"ns_coefficients", "row_splits"}:
            param_group[key] = _plain(param_group[key])

    def torch_state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:
            lacking = [key for key in self._own_keys if group.get(key)]
            if lacking := lacking + ["ns_coefficients"] * (len(_coefficients(group)) > 3):
                raise ValueError(
                    f"fused_optim: torch's Muon cannot continue with this {lacking[0]}. "
                    "Use state_dict(), or take that option out of the groups first."
                )
        return super().torch_state_dict()

    def _array(self, key: str, group: Group, param: Tensor) -> _arrays.Array:
        array = super()._array(key, group, param)
        if key == _MOMENTS and group.get("matrices") == "flattened":
            return array._replace(shape=[param.size(0), *[1] * (param.dim() - 1)])
        return array


def _plain(value: Any) -> Any:
    """A configuration library's lists would not load from a checkpoint."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(_plain, value)) if is_list else value


def _check_group(group: Group) -> None:
    if not group.get("use_muon", True):
        raise ValueError("Muon got a group with use_muon=False. MuonAdamW takes such groups.")
    _matrices(group)
    _row_splits(group)
    if (beta := group.get("row_beta")) is not None and not (
        isinstance(beta, Real) and 0 < float(beta) < 1
    ):
        raise ValueError(f"row_beta must be above 0 and below 1, but is {beta!r}")
