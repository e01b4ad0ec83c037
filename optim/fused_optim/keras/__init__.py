"""Keras 3 optimizers for the torch backend: `fused_optim.keras` in place of `keras.optimizers`."""

_NEEDS = (
    "fused_optim.keras needs Keras 3 on its torch backend: install `fused_optim[keras]`, and set "
    "KERAS_BACKEND=torch before Keras is first imported"
)

try:
    import keras as _keras
except ModuleNotFoundError as error:  # Keras itself, or the backend that it was told to use
    raise ModuleNotFoundError(f"{_NEEDS} ({error}).", name=error.name) from error
if _keras.backend.backend() != "torch":
    raise ImportError(f"{_NEEDS} (its backend is {_keras.backend.backend()}).")

from fused_optim.keras._base import Optimizer  # noqa: E402
from fused_optim.keras._loss_scale import LossScaleOptimizer  # noqa: E402
from fused_optim.keras._optimizers import (  # noqa: E402
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Lamb,
    Lion,
    Nadam,
    RMSprop,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Lion",
    "LossScaleOptimizer",
    "Nadam",
    "Optimizer",
    "RMSprop",
]
