"""Runs a Keras optimizer of ours beside Keras's own. Importing this needs Keras."""

import os

import pytest
import torch
from torch.testing import assert_close

from helpers import assert_identical

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")

import fused_optim.keras as fused  # noqa: E402

SHAPES = [(5, 3, 2), (37,), (), (17, 19), (2, 1, 1)]
# Large epsilons, so that one in the wrong place shows.
CASES = {
    "SGD": {},
    "SGD-momentum": {"momentum": 0.8},
    "SGD-nesterov": {"momentum": 0.8, "nesterov": True},
    "RMSprop": {"rho": 0.8, "epsilon": 0.01},
    "RMSprop-momentum": {"momentum": 0.7, "epsilon": 0.01},
    "RMSprop-centered": {"centered": True, "epsilon": 0.01},
    "RMSprop-both": {"centered": True, "momentum": 0.7},
    "Adagrad": {"initial_accumulator_value": 0.3, "epsilon": 0.1},
    "Adadelta": {"rho": 0.8, "epsilon": 0.01},
    "Adam": {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01},
    "Adam-amsgrad": {"beta_2": 0.5, "amsgrad": True},
    "AdamW": {},
    "AdamW-amsgrad": {"beta_2": 0.5, "amsgrad": True},
    "Adamax": {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01},
    "Nadam": {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01},
    "Lion": {"beta_1": 0.7, "beta_2": 0.9},
    "Ftrl": {},
    "Ftrl-regularized": {
        "learning_rate_power": -0.4,
        "l1_regularization_strength": 0.2,
        "l2_regularization_strength": 0.3,
        "l2_shrinkage_regularization_strength": 0.1,
        "beta": 0.4,
    },
    "Lamb": {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01},
    "Adafactor": {},
    "Adafactor-tuned": {
        "learning_rate": 0.6,
        "beta_2_decay": -0.5,
        "epsilon_1": 0.01,
        "epsilon_2": 1.0,
        "clip_threshold": 0.7,
        "relative_step": False,
    },
}
CLASSES = [case for case in CASES if "-" not in case]
EVERYTHING = {
    "weight_decay": 0.3,
    "global_clipnorm": 5.0,
    "loss_scale_factor": 3.0,
    "gradient_accumulation_steps": 2,
    "use_ema": True,
    "ema_momentum": 0.6,
    "ema_overwrite_frequency": 3,
}
STAGES = {
    "decay": {"weight_decay": 0.3},
    "clipnorm": {"clipnorm": 3.0},
    "global_clipnorm": {"global_clipnorm": 3.0},
    "clipvalue": {"clipvalue": 0.5, "loss_scale_factor": 3.0},
    "accumulation": {"gradient_accumulation_steps": 3, "clipnorm": 1.0, "loss_scale_factor": 2.0},
    "ema": {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 3},
    "everything": EVERYTHING,
}


def make(module, case, **options):
    return getattr(module, case.split("-")[0])(**{"learning_rate": 0.05, **CASES[case], **options})


def values(variables):
    return [variable.value.detach().clone() for variable in variables]


class Run:
    """An optimizer, and variables that start the same in every run."""

    def __init__(self, optimizer, dtype="float32", shapes=SHAPES):
        random = torch.Generator().manual_seed(1)
        self.optimizer = optimizer
        self.variables = [
            keras.Variable(torch.randn(shape, generator=random), dtype=dtype, name=f"v{index}")
            for index, shape in enumerate(shapes)
        ]

    def built(self):
        self.optimizer.build(self.variables)
        return self

    def grads(self, skip=()):
        return [
            None if index in skip else torch.randn(variable.shape).to(variable.value)
            for index, variable in enumerate(self.variables)
        ]

    def apply(self, grads):
        self.optimizer.apply(grads, self.variables)

    def stateless_apply(self, grads):
        """Checks that nothing is written in place, then keeps the results."""
        before = self.state()
        given = values(self.optimizer.variables), values(self.variables)
        variables, own = self.optimizer.stateless_apply(given[0], grads, given[1])
        assert_identical(given[1] + given[0], before)
        assert_identical(self.state(), before)
        for variable, value in zip(self.everything(), variables + own, strict=True):
            variable.assign(value)

    def everything(self):
        return self.variables + self.optimizer.variables

    def state(self):
        return values(self.everything())


def pair(case, **options):
    return Run(make(fused, case, **options)), Run(make(keras.optimizers, case, **options))


def assert_same(ours, oracle, limit=2e-5):
    for variable, actual, expected in zip(
        ours.everything(), ours.state(), oracle.state(), strict=True
    ):
        assert_close(
            actual,
            expected,
            rtol=limit,
            atol=limit,
            msg=lambda text, path=variable.path: f"{path}: {text}",
        )


def compare(ours, oracle, steps=5, skips=None, method="apply", **limits):
    for step in range(steps):
        grads = ours.grads((skips or {}).get(step, ()))
        kept = [None if grad is None else grad.clone() for grad in grads]
        getattr(ours, method)(grads)
        assert_identical(grads, kept)
        oracle.apply(grads)
        assert_same(ours, oracle, **limits)
