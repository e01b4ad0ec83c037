"""Twins of a function that differ in their defaults. TorchScript takes no `partial` or wrapper."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., None])


def omitted() -> float:
    """Stands for a number that a scripted caller left out. TorchScript has no global constants."""
    return -1e300


def with_defaults(function: Function, **changed: float) -> Function:
    """A copy in which the named positional arguments have other defaults."""
    defaults = tuple(
        changed.get(name, argument.default)
        for name, argument in inspect.signature(function).parameters.items()
        if argument.kind is argument.POSITIONAL_OR_KEYWORD
        and argument.default is not argument.empty
    )
    twin = FunctionType(function.__code__, function.__globals__, argdefs=defaults)
    twin.__annotations__ = function.__annotations__
    return cast(Function, twin)


def saveable(function: Function) -> Function:
    """Saved code loses the `*` of a signature, and cannot be loaded if required arguments then
    follow optional ones. So TorchScript compiles a twin in which they have defaults: False for a
    flag, and for a number `omitted()`, which `run` refuses.
    """
    twin = with_defaults(function)
    twin.__kwdefaults__ = {
        name: False if argument.annotation is bool else omitted()
        for name, argument in inspect.signature(function).parameters.items()
        if argument.kind is argument.KEYWORD_ONLY
    }
    vars(function)["__prepare_scriptable__"] = lambda: twin
    return function
