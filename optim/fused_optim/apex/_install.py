"""Puts this package under apex's own module names."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from torch import Tensor

_OPTIMIZERS = {
    "fused_adagrad": "FusedAdagrad",
    "fused_adam": "FusedAdam",
    "fused_lamb": "FusedLAMB",
    "fused_mixed_precision_lamb": "FusedMixedPrecisionLamb",
    "fused_novograd": "FusedNovoGrad",
    "fused_sgd": "FusedSGD",
}


class FusedLayerNormAffineFunction:
    """Torch's layer norm. Megatron builds its models on this name as soon as `apex` imports."""

    @staticmethod
    def forward(
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: list[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return torch.nn.functional.layer_norm(input, normalized_shape, weight, bias, eps)

    apply = forward  # Megatron reads the signature of the one, and calls the other


def _contents() -> dict[str, dict[str, object]]:
    """Each module, after its parent, with what it holds."""
    ours = vars(importlib.import_module("fused_optim.apex"))
    applier = {"MultiTensorApply": ours["MultiTensorApply"]}
    return {
        "apex": {},
        "apex.optimizers": {name: ours[name] for name in _OPTIMIZERS.values()},
        **{f"apex.optimizers.{file}": {name: ours[name]} for file, name in _OPTIMIZERS.items()},
        "apex.multi_tensor_apply": applier | {"multi_tensor_applier": ours["multi_tensor_applier"]},
        "apex.multi_tensor_apply.multi_tensor_apply": applier,
        "apex.normalization": {},
        "apex.normalization.fused_layer_norm": {
            "FusedLayerNormAffineFunction": FusedLayerNormAffineFunction
        },
        "amp_C": {name: getattr(ours["amp_C"], name) for name in ours["amp_C"].__all__},
    }


def install() -> None:
    """Makes `import apex` and `import amp_C` give ours, in this process, for code that cannot be
    edited. Call it before importing that code. It refuses to hide a real apex."""
    for name in ("apex", "amp_C"):
        module = sys.modules.get(name)
        spec = importlib.util.find_spec(name) if module is None else module.__spec__
        origin = spec and spec.origin  # a bare folder of that name has none
        if origin != __name__ and (origin or module):
            raise RuntimeError(
                f"fused_optim: install() would hide the real {name}, from {origin or module}. "
                "Uninstall it, or import from fused_optim.apex instead."
            )
    for name, contents in _contents().items():
        spec = ModuleSpec(name, None, origin=__name__, is_package=name != "amp_C")
        made: ModuleType = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
        vars(made).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, made)
