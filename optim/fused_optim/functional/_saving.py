"""Lets a function with torch's signature survive `torch.jit.save`."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., None])


def omitted() -> float:
    """Stands for a number that a scripted caller left out. TorchScript has no global constants."""
    return -1e300


def saveable(function: Function) -> Function:
    """Saved code loses the `*` of a signature, and cannot be loaded if required arguments then
    follow optional ones. So TorchScript compiles a twin in which they have defaults: False for a
    flag, and for a number `omitted()`, which `run` refuses.
    """
    twin = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    twin.__annotations__ = function.__annotations__
    twin.__kwdefaults__ = {
        name: False if argument.annotation is bool else omitted()
        for name, argument in inspect.signature(function).parameters.items()
        if argument.kind is argument.KEYWORD_ONLY
    }
    vars(function)["__prepare_scriptable__"] = lambda: twin
    return function
