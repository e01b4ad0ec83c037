"""Whatever can be imported from a submodule of torch.optim can be from ours."""

import importlib
import pkgutil

import pytest
import torch

import fused_optim
from fused_optim import functional

NAMES = [each.name for each in pkgutil.iter_modules(torch.optim.__path__) if each.name[0] != "_"]


@pytest.mark.parametrize("name", NAMES)
def test_each_name_is_ours_where_we_have_one_and_else_torchs(name):
    theirs, imported = importlib.import_module(f"torch.optim.{name}"), {}
    exec(f"from fused_optim.{name} import *", imported)
    for each in theirs.__all__:
        source = next(one for one in (functional, fused_optim, theirs) if each in one.__all__)
        assert imported[each] is getattr(source, each)
    assert getattr(fused_optim, name) is importlib.import_module(f"fused_optim.{name}")


def test_names_outside_all_are_there_too():
    from fused_optim.adamw import Adam, AdamW

    from fused_optim.lr_scheduler import _LRScheduler
    from fused_optim.optimizer import ParamsT

    assert _LRScheduler is torch.optim.lr_scheduler._LRScheduler
    assert ParamsT is importlib.import_module("torch.optim.optimizer").ParamsT
    assert (Adam, AdamW) == (fused_optim.Adam, fused_optim.AdamW)
