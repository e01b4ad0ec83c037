"""Float64 transcriptions of apex's formulas, and the settings that its classes are tested in."""

import copy

import pytest
import torch

import references
from fused_optim import apex
from helpers import params_of, snapshot


def adagrad(p, g, s, lr, eps=1e-10, weight_decay=0, adagrad_w_mode=False):
    inside, outside = (0, weight_decay * p) if adagrad_w_mode else (weight_decay * p, 0)
    s["sum"] = s.get("sum", 0) + (g + inside) ** 2
    return p - lr * ((g + inside) / (s["sum"].sqrt() + eps) + outside)


def adam(
    p,
    g,
    s,
    lr,
    bias_correction=True,
    betas=(0.9, 0.999),
    eps=1e-8,
    adam_w_mode=True,
    weight_decay=0,
):
    c1, c2 = references.corrections(s, betas, bias_correction)
    inside, outside = (0, weight_decay * p) if adam_w_mode else (weight_decay * p, 0)
    m = s["exp_avg"] = betas[0] * s.get("exp_avg", 0) + (1 - betas[0]) * (g + inside)
    v = s["exp_avg_sq"] = betas[1] * s.get("exp_avg_sq", 0) + (1 - betas[1]) * (g + inside) ** 2
    return p - lr * (m / c1 / ((v / c2).sqrt() + eps) + outside)


def sgd(
    p, g, s, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, wd_after_momentum=False
):
    inside, outside = (0, weight_decay * p) if wd_after_momentum else (weight_decay * p, 0)
    g = g + inside
    if momentum:
        old = s.get("momentum_buffer")
        new = s["momentum_buffer"] = g if old is None else momentum * old + (1 - dampening) * g
        g = g + momentum * new if nesterov else new
    return p - lr * (g + outside)


FORMULAS = {
    "FusedAdagrad": adagrad,
    "FusedAdam": adam,
    "FusedSGD": sgd,
    "FusedLAMB": references.lamb,
    "FusedNovoGrad": references.novograd,
    "FusedMixedPrecisionLamb": references.lamb,
}


class Oracle(torch.optim.Optimizer):
    """A formula with one count for each group, after LAMB's clipping over all groups."""

    def __init__(self, name, params, **options):
        self.formula = FORMULAS[name]
        self.limit = options.pop("max_grad_norm", 1.0 if self.formula is references.lamb else None)
        options.pop("capturable", None)
        super().__init__(params, options)

    @torch.no_grad()
    def step(self):
        grads = [param.grad.flatten() for param in params_of(self) if param.grad is not None]
        divisor = max(1, torch.cat(grads).norm() / self.limit) if self.limit else 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            options = {key: group[key] for key in group.keys() - {"params", "step", "initial_lr"}}
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    state["step"] = group["step"]
                    param.copy_(self.formula(param.clone(), param.grad / divisor, state, **options))
                    del state["step"]


CASES = [
    ("FusedAdagrad", {}),
    ("FusedAdagrad", {"weight_decay": 0.1, "eps": 0.1}),
    ("FusedAdagrad", {"weight_decay": 0.1, "adagrad_w_mode": True}),
    ("FusedAdam", {"weight_decay": 0.1}),
    ("FusedAdam", {"bias_correction": False, "betas": (0.5, 0.8), "eps": 0.1}),
    ("FusedAdam", {"capturable": True}),
    ("FusedAdam", {"weight_decay": 0.1, "adam_w_mode": False}),
    ("FusedSGD", {"weight_decay": 0.1}),
    ("FusedSGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    (
        "FusedSGD",
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "wd_after_momentum": True},
    ),
    ("FusedLAMB", {}),
    ("FusedLAMB", {"weight_decay": 0, "max_grad_norm": 1e3, "grad_averaging": False}),
    ("FusedLAMB", {"adam_w_mode": False, "bias_correction": False, "max_grad_norm": None}),
    ("FusedLAMB", {"weight_decay": 0, "use_nvlamb": True, "betas": (0.5, 0.8), "eps": 0.01}),
    ("FusedNovoGrad", {"weight_decay": 0.1}),
    ("FusedNovoGrad", {"norm_type": 0, "eps": 0.1, "grad_averaging": False}),
    ("FusedNovoGrad", {"init_zero": True, "bias_correction": False, "betas": (0.5, 0.8)}),
    ("FusedNovoGrad", {"reg_inside_moment": True, "weight_decay": 0.1}),
    ("FusedMixedPrecisionLamb", {"betas": (0.5, 0.8), "max_grad_norm": 2.0}),
]
every_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
every_class = pytest.mark.parametrize(("name", "options"), dict(CASES).items(), ids=FORMULAS)
LR = 1 / 64  # exact in the float32 tensor that capturable=True keeps it in


def make(name, params, options):
    return getattr(apex, name)(params, lr=LR, **options)


def grouped(params):
    return [{"params": params[:3]}, {"params": params[3:], "lr": 2 * LR}]


def everything(optimizer):
    counts = [copy.deepcopy(group.get("step", -1)) for group in optimizer.param_groups]
    return {**snapshot(optimizer), "counts": counts}
