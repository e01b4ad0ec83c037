"""The settings that the functional classes are tested in."""

import inspect

import pytest

from cases import CASES
from fused_optim import functional

CLASSES = [name[10:] for name in functional.__all__ if name.startswith("Functional")]


def our_class(name):
    return getattr(functional, f"Functional{name}")


CLASS_CASES = [
    case
    for case in CASES
    if case.name in CLASSES
    and case.options.keys() <= inspect.signature(our_class(case.name)).parameters.keys()
]
every_class_case = pytest.mark.parametrize("case", CLASS_CASES, ids=str)
every_class = pytest.mark.parametrize(
    "case", {case.name: case for case in CLASS_CASES}.values(), ids=lambda case: case.name
)


def make(case, params, **more):
    return our_class(case.name)(params, **case.options, **more)


def grads_of(params):
    return [param.grad for param in params]
