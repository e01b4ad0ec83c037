"""Fused multi-tensor optimizers: `import fused_optim as optim` in place of `torch.optim`."""

from torch.optim import LBFGS, Optimizer, lr_scheduler, swa_utils

from fused_optim._optimizers.adagrad import Adagrad
from fused_optim._optimizers.adam import Adam, AdamW
from fused_optim._optimizers.rmsprop import RMSprop
from fused_optim._optimizers.sgd import SGD

__version__ = "0.1.0"
__all__ = [
    "LBFGS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
    "swa_utils",
]
