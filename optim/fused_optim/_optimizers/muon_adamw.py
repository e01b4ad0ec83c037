import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from torch import Tensor, nn

from fused_optim import _options
from fused_optim._combined import Combined
from fused_optim._hidden_weights import hidden_weights
from fused_optim._optimizers.adam import AdamW
from fused_optim._optimizers.muon import QUINTIC, Coefficients, Muon, RowSplits
from fused_optim._options import MEMBER, Options
from fused_optim._rule import Group

_MUON, _ADAMW = 0, 1


class MuonAdamW(Combined):
    """Muon for a model's hidden matrices, convolutions and stacked experts, and AdamW for its
    embeddings, its output head and its vectors. Print it to see the split.

    Args:
        model_or_groups: a module, or parameter groups that each say `use_muon`.
        lr: serves both rules, since Muon's update is scaled to the usual RMS of AdamW's.
        adamw_lr: AdamW's rate, if it is to differ.
        weight_decay: decoupled. A module's vectors, such as biases and gains, get none.
        betas, eps: AdamW's. The other arguments are as in `Muon`.
        adamw: patterns of parameters' names, as in fnmatch, that go to AdamW whatever they are.
        row_splits: `Muon`'s `row_splits` for the parameters whose names match each pattern.
    """

    def __init__(
        self,
        model_or_groups: nn.Module | Iterable[Group],
        lr: float = 1e-3,
        *,
        adamw_lr: float | None = None,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = QUINTIC,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        row_beta: float | None = None,
        adamw: Iterable[str] = (),
        row_splits: Mapping[str, RowSplits] = {},
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._names: dict[Tensor, str] = {}
        if isinstance(model_or_groups, nn.Module):
            model = model_or_groups
            self._names = {param: name for name, param in model.named_parameters()}
            vectors = [param for param in self._names if param.dim() < 2]
            others = [param for param in self._names if param.dim() >= 2]
            by_decay: list[Group] = [{"params": others}, {"params": vectors, "weight_decay": 0.0}]
            groups = self.split_groups(model, by_decay, adamw=adamw, row_splits=row_splits)
        elif adamw or row_splits:
            raise ValueError(
                "fused_optim: `adamw` and `row_splits` match a module's names. With groups, say "
                "use_muon and row_splits in each group."
            )
        else:
            groups = [_completed_group(group) for group in model_or_groups]
        if not groups:
            raise ValueError("optimizer got an empty parameter list")

        def share(use_muon: bool) -> list[Group]:
            return [group for group in groups if group["use_muon"] == use_muon] or [unused]

        unused: Group = {"params": []}
        given: dict[str, Any] = dict(options)
        shared = {key: given.pop(key) for key in _options.STORAGE & given.keys()}
        shared |= {"weight_decay": weight_decay, "fused": fused}
        iteration: dict[str, Any] = dict(ns_coefficients=ns_coefficients, ns_steps=ns_steps)
        iteration |= dict(adjust_lr_fn=adjust_lr_fn, row_beta=row_beta)
        members = [
            Muon(share(True), lr, momentum=momentum, nesterov=nesterov, **iteration, **shared),
            AdamW(share(False), lr if adamw_lr is None else adamw_lr, betas, eps, **shared),
        ]
        for member in members:
            member.param_groups = [group for group in member.param_groups if group is not unused]
        super().__init__(members, **given)
        self.param_groups = groups  # in the order given, which schedulers' lists follow

    @classmethod
    def split_groups(
        cls,
        model: nn.Module,
        groups: Iterable[Group],
        *,
        adamw: Iterable[str] = (),
        row_splits: Mapping[str, RowSplits] = {},
    ) -> list[Group]:
        """Cuts groups of a model's parameters by rule, into groups that say `use_muon`."""
        if not isinstance(row_splits, Mapping):
            raise TypeError("fused_optim: row_splits must map patterns of names to their splits")
        kinds: dict[Tensor, Group] = {
            param: {"use_muon": True} | ({"matrices": matrices} if matrices else {})
            for param, matrices in hidden_weights(model).items()
        }
        for pattern in [adamw] if isinstance(adamw, str) else adamw:
            for param in _matching(model, pattern):
                kinds.pop(param, None)
        for pattern, splits in row_splits.items():
            if not (matched := [param for param in _matching(model, pattern) if param in kinds]):
                raise ValueError(f"fused_optim: {pattern!r} matches none of Muon's parameters")
            if transposed := _transposed_weights(model).intersection(matched):
                raise ValueError(
                    f"fused_optim: {pattern!r} matches {len(transposed)} weights of Conv1D layers, "
                    "whose outputs are columns. row_splits would cut their inputs; leave it out."
                )
            for param in matched:
                kinds[param]["row_splits"] = splits
        parts: dict[object, Group] = {}
        for index, group in enumerate(groups):
            for param in group["params"]:
                kind = kinds.get(param, {"use_muon": False})
                part = parts.setdefault((index, repr(kind)), group | kind | {"params": []})
                part["params"].append(param)
        return sorted(parts.values(), key=lambda part: not part["use_muon"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_built and (MEMBER not in param_group or "use_muon" in param_group):
            param_group.update(_completed_group(param_group))
            param_group[MEMBER] = _MUON if param_group["use_muon"] else _ADAMW
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_names": self._names}

    def __repr__(self) -> str:
        lines = []
        for group in self.param_groups:
            params, rule = group["params"], ("Muon", "AdamW")[group[MEMBER]]
            keys = ("lr", "weight_decay", "matrices", "row_splits")
            settings = ", ".join(f"{key}={group[key]}" for key in keys if key in group)
            elements = sum(param.numel() for param in params)
            lines.append(f"  {rule}: {len(params)} tensors, {elements:,} elements, {settings}")
            named = [param for param in params if rule == "AdamW" and param in self._names]
            lines += [f"    {self._names[param]}" for param in named if param.dim() >= 2]
        return "\n".join([f"{type(self).__name__} (", *lines, ")"])


def _transposed_weights(model: nn.Module) -> set[Tensor]:
    """Those of transformers' Conv1D, as in GPT-2."""
    layers = (module for module in model.modules() if type(module).__name__ == "Conv1D")
    return {param for layer in layers for param in layer.parameters()}


def _matching(model: nn.Module, pattern: str) -> list[nn.Parameter]:
    named = model.named_parameters(remove_duplicate=False)
    if not (found := [param for name, param in named if fnmatch.fnmatchcase(name, pattern)]):
        raise ValueError(f"fused_optim: {pattern!r} matches the name of no parameter")
    return found


def _completed_group(group: Any) -> Group:
    """A copy. Four or more dimensions can only be a convolution; three may also be experts."""
    if not isinstance(group, dict) or not isinstance(group.get("use_muon"), bool):
        raise TypeError(
            "fused_optim: MuonAdamW cannot tell an embedding table from a hidden matrix by its "
            "shape. Pass the model itself, or groups that each say use_muon=True or False."
        )
    params = group["params"]
    params = [params] if isinstance(params, Tensor) else list(params)
    dims = {(param[1] if isinstance(param, tuple) else param).dim() for param in params}
    flattened = group["use_muon"] and 3 not in dims and max(dims, default=0) > 3
    return ({"matrices": "flattened"} if flattened else {}) | group | {"params": params}
