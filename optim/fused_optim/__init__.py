"""Fused multi-tensor optimizers: `import fused_optim as optim` in place of `torch.optim`."""

from typing import Any

import torch.optim as _torch_optim
from torch.optim import LBFGS, Optimizer, lr_scheduler, swa_utils

from fused_optim import _submodules  # noqa: F401
from fused_optim._backward import step_in_backward
from fused_optim._clip import clip_grad_norm_
from fused_optim._combined import Combined
from fused_optim._optimizers.adadelta import Adadelta
from fused_optim._optimizers.adafactor import Adafactor
from fused_optim._optimizers.adagrad import Adagrad
from fused_optim._optimizers.adam import Adam, AdamW
from fused_optim._optimizers.adamax import Adamax
from fused_optim._optimizers.adan import Adan
from fused_optim._optimizers.ademamix import AdEMAMix
from fused_optim._optimizers.adopt import ADOPT
from fused_optim._optimizers.asgd import ASGD
from fused_optim._optimizers.ftrl import Ftrl
from fused_optim._optimizers.lamb import LAMB
from fused_optim._optimizers.lion import Lion
from fused_optim._optimizers.muon import Muon
from fused_optim._optimizers.muon_adamw import MuonAdamW
from fused_optim._optimizers.nadam import NAdam
from fused_optim._optimizers.novograd import NovoGrad
from fused_optim._optimizers.prodigy import Prodigy
from fused_optim._optimizers.radam import RAdam
from fused_optim._optimizers.rmsprop import RMSprop
from fused_optim._optimizers.rowwise_adagrad import RowwiseAdagrad
from fused_optim._optimizers.rprop import Rprop
from fused_optim._optimizers.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from fused_optim._optimizers.sgd import SGD
from fused_optim._optimizers.sparse_adam import SparseAdam
from fused_optim._optimizers.stable_adamw import StableAdamW

__version__ = "0.2.0"
__all__ = [
    "ADOPT",
    "ASGD",
    "LAMB",
    "LBFGS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "Combined",
    "Ftrl",
    "Lion",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "NovoGrad",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowwiseAdagrad",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "SparseAdam",
    "StableAdamW",
    "clip_grad_norm_",
    "lr_scheduler",
    "step_in_backward",
    "swa_utils",
]


def __getattr__(name: str) -> Any:
    """Whatever else the installed torch.optim exports."""
    if name in _torch_optim.__all__:
        return getattr(_torch_optim, name)
    raise AttributeError(f"module 'fused_optim' has no attribute '{name}'")
