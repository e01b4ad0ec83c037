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
        return hasattr(torch.optim, self.name) and self.options.keys().isdisjoint(
            ("eps_inside_sqrt", "cautious")
        )

    @property
    def takes_complex(self):
        return self.name not in ("Adafactor", "RowwiseAdagrad")

    @property
    def takes_sums(self):
        """The order of a sum, and so its last bit, depends on the back end and the layout."""
        return self.name in (
            "LAMB",
            "NovoGrad",
            "Adafactor",
            "StableAdamW",
            "Prodigy",
            "RowwiseAdagrad",
        )

    @property
    def joins_tensors(self):
        """Each tensor's step depends on all the others."""
        return self.name == "Prodigy"

    def ours(self, params, **more):
        optimizer = getattr(fused_optim, self.name)(params, **(self.options | more))
        if self.name.startswith("ScheduleFree"):
            optimizer.train()
        return optimizer

    def oracle(self, params, **more):
        """Torch's for-loop code, or a formula where torch has none."""
        if self.name == "Prodigy":
            return references.Prodigy(params, **(self.options | more))
        if not self.has_namesake:
            return references.Reference(self.name, params, **(self.options | more))
        cls = getattr(references, self.name, getattr(torch.optim, self.name))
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
    Case("AdamW", {"lr": 0.02, "cautious": True}),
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
    *_cases("Adadelta", {}, {"lr": 0.5, "rho": 0.5, "eps": 0.01}),
    *_cases("Adamax", {"lr": 0.02}, {"betas": (0.5, 0.8), "eps": 0.1}),
    *_cases(
        "NAdam",
        {"lr": 0.02},
        {
            "betas": (0.5, 0.8),
            "eps": 0.1,
            "momentum_decay": 0.5,
            "weight_decay": 0.1,
            "decoupled_weight_decay": True,
        },
    ),
    *_cases(
        "RAdam",
        {"lr": 0.05},
        {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True},
    ),
    Case("Rprop"),
    Case("Rprop", {"lr": 0.02, "etas": (0.3, 1.5), "step_sizes": (0.005, 0.05), "maximize": True}),
    *_cases("ASGD", {"lr": 0.05}, {"lambd": 0.1, "alpha": 0.5, "t0": 1}),
    # The default of the first eps depends on the dtype, and the oracle's is always float64.
    *_cases(
        "Adafactor",
        {"eps": (1e-7, 1e-3)},
        {"lr": 0.5, "beta2_decay": -0.3, "eps": (0.7, 2.0), "d": 1.1},
    ),
    # Binary fractions: where the blend cancels to nothing, rounding would choose its sign.
    *_cases("Lion", {"lr": 0.02, "betas": (0.875, 0.96875)}, {"betas": (0.5, 0.75)}),
    *_cases(
        "Ftrl",
        {"lr": 0.1, "initial_accumulator_value": 0.125},
        {"learning_rate_power": -0.3, "initial_accumulator_value": 0.5},
        {"learning_rate_power": 0},
        {
            "l1_regularization_strength": 0.5,
            "l2_regularization_strength": 0.2,
            "l2_shrinkage_regularization_strength": 0.1,
            "beta": 0.3,
        },
    ),
    *_cases(
        "LAMB",
        {"lr": 0.02, "max_grad_norm": None},
        {"weight_decay": 0},
        {"weight_decay": 0, "use_nvlamb": True},
        {"bias_correction": False, "grad_averaging": False},
        {"adam_w_mode": False, "betas": (0.5, 0.8), "eps": 0.1},
    ),
    *_cases(
        "NovoGrad",
        {"lr": 0.02},
        {"bias_correction": False, "grad_averaging": False, "init_zero": True, "betas": (0.5, 0.8)},
        {"norm_type": 0, "eps": 0.1},
        {"reg_inside_moment": True, "weight_decay": 0.1},
    ),
    # test_ported.py has every option of these, against the libraries that they follow.
    Case("ADOPT", {"lr": 0.02, "weight_decay": 0.1, "maximize": True}),
    Case("AdEMAMix", {"lr": 0.02, "betas": (0.8, 0.9, 0.95), "t_alpha": 4}),
    Case("StableAdamW", {"lr": 0.02}),
    Case("ScheduleFreeSGD", {"lr": 0.05}),
    Case("ScheduleFreeAdamW", {"lr": 0.02, "weight_decay": 0.1, "warmup_steps": 2}),
    Case("Adan", {"lr": 0.02, "weight_decay": 0.1, "cautious": True}),
    Case(
        "Prodigy", {"lr": 0.5, "d0": 0.02, "d_coef": 8.0, "growth_rate": 1.05, "weight_decay": 0.1}
    ),
    Case("RowwiseAdagrad", {"lr": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.25}),
]
# Muon takes only matrices and iterates in bf16, so test_muon.py has its cases.
# The last case of each optimizer, which has the most state.
ONE_EACH = list({case.name: case for case in CASES}.values())

every_case = pytest.mark.parametrize("case", CASES, ids=str)
every_optimizer = pytest.mark.parametrize("case", ONE_EACH, ids=lambda case: case.name)
every_namesake = pytest.mark.parametrize(
    "case", [case for case in ONE_EACH if case.has_namesake], ids=lambda case: case.name
)
NAMESAKES = ["Muon", "SparseAdam", *(case.name for case in ONE_EACH if case.has_namesake)]
