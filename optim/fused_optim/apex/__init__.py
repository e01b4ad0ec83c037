"""NVIDIA apex's fused optimizers and multi-tensor functions, on this package's kernels."""

from fused_optim.apex import amp_C
from fused_optim.apex._adagrad import FusedAdagrad
from fused_optim.apex._adam import FusedAdam
from fused_optim.apex._applier import MultiTensorApply, multi_tensor_applier
from fused_optim.apex._install import install
from fused_optim.apex._lamb import FusedLAMB, FusedMixedPrecisionLamb
from fused_optim.apex._novograd import FusedNovoGrad
from fused_optim.apex._sgd import FusedSGD

__all__ = [
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedNovoGrad",
    "FusedSGD",
    "MultiTensorApply",
    "amp_C",
    "install",
    "multi_tensor_applier",
]
