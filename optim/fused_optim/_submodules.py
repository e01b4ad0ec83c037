"""`torch.optim`'s submodules under our name, so that `from fused_optim.X import Y` works for each.

This only registers them. Type checkers read the stubs of the same names.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_SHARED = ("lbfgs", "lr_scheduler", "optimizer", "swa_utils")
_RULES = (
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sparse_adam",
)


def _with_our_rule(theirs: ModuleType, name: str) -> ModuleType:
    """Like torch's module, but its class and its function are ours."""

    def find(attribute: str) -> Any:
        value = getattr(theirs, attribute)
        for source in ("fused_optim", "fused_optim.functional"):
            if attribute in (ours := importlib.import_module(source)).__all__:
                return getattr(ours, attribute)
        return value

    module = ModuleType(f"fused_optim.{name}")
    vars(module).update(__getattr__=find, __all__=theirs.__all__, __file__=__file__)
    return module


for _name in (*_SHARED, *_RULES):
    _module = sys.modules[f"torch.optim.{_name}"]
    _module = _module if _name in _SHARED else _with_our_rule(_module, _name)
    sys.modules[f"fused_optim.{_name}"] = _module
    setattr(sys.modules["fused_optim"], _name, _module)
