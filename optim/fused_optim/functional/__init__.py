"""Optimizers that are handed their gradients: functions, and classes that TorchScript compiles."""

from fused_optim.functional._adadelta import FunctionalAdadelta, adadelta
from fused_optim.functional._adagrad import FunctionalAdagrad, adagrad
from fused_optim.functional._adam import FunctionalAdam, FunctionalAdamW, adam, adamw
from fused_optim.functional._adamax import FunctionalAdamax, adamax
from fused_optim.functional._asgd import asgd
from fused_optim.functional._nadam import nadam
from fused_optim.functional._radam import radam
from fused_optim.functional._register import register
from fused_optim.functional._rmsprop import FunctionalRMSprop, rmsprop
from fused_optim.functional._rprop import FunctionalRprop, rprop
from fused_optim.functional._sgd import FunctionalSGD, sgd

__all__ = [
    "FunctionalAdadelta",
    "FunctionalAdagrad",
    "FunctionalAdam",
    "FunctionalAdamW",
    "FunctionalAdamax",
    "FunctionalRMSprop",
    "FunctionalRprop",
    "FunctionalSGD",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "nadam",
    "radam",
    "register",
    "rmsprop",
    "rprop",
    "sgd",
]
