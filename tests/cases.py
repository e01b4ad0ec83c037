"""Every optimizer with every option. Each test file runs its own behaviour over these."""

import inspect
from dataclasses import dataclass, field

import pytest
import torch

import fused_optim
import references


@dataclass(frozen=True)
class Case:
    name: str
    options: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join(
            [self.name, *(f"{key}={value}".replace(" ", "") for key, value in self.options.items())]
        )

    @property
    def has_namesake(self):
        return hasattr(torch.optim, self.name) and "eps_inside_sqrt" not in self.options

    def ours(self, params, **more):
        return getattr(fused_optim, self.name)(params, **(self.options | more))

    def oracle(self, params, **more):
        """Torch's for-loop code, or a formula where torch has none."""
        if not self.has_namesake:
            return references.Reference(self.name, params, **(self.options | more))
        cls = getattr(torch.optim, self.name)
        loop = {"foreach": False} if "foreach" in inspect.signature(cls).parameters else {}
        return cls(params, **(self.options | more | loop))


def _cases(name, base, *variants):
    """The base options alone, then with each variant, then with maximize and weight decay."""
    return [
        Case(name, base | variant)
        for variant in ({}, {"maximize": True, "weight_decay": 0.1}, *variants)
    ]


CASES = [
    *_cases(
        "SGD",
        {"lr": 0.05},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True},
    ),
    *_cases(
        "Adam",
        {"lr": 0.02},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
        {"betas": (0.0, 0.5), "eps": 0.1},
        {"betas": (0.8, 0.7), "amsgrad": True},
    ),
    *_cases("AdamW", {"lr": 0.02}, {"amsgrad": True, "betas": (0.9, 0.8)}),
    *_cases(
        "Adagrad", {"lr": 0.1}, {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1}
    ),
    *_cases(
        "RMSprop",
        {"alpha": 0.9},
        {"momentum": 0.5},
        {"centered": True},
        {"eps_inside_sqrt": True, "eps": 0.1, "centered": True, "momentum": 0.5},
        {"centered": True, "momentum": 0.9, "eps": 0.1},
    ),
]
# The last case of each optimizer, which has the most state.
ONE_EACH = list({case.name: case for case in CASES}.values())

every_case = pytest.mark.parametrize("case", CASES, ids=str)
every_optimizer = pytest.mark.parametrize("case", ONE_EACH, ids=lambda case: case.name)
every_namesake = pytest.mark.parametrize(
    "case", [case for case in ONE_EACH if case.has_namesake], ids=lambda case: case.name
)
