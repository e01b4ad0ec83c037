"""Torch's own lists of valid and invalid inputs. Importing them freezes torch.backends flags."""

import copy
import warnings

import pytest
import torch

import fused_optim
from cases import NAMESAKES, Case
from helpers import assert_matches, clones, make_params, params_of, set_grads

common = pytest.importorskip("torch.testing._internal.common_optimizers")
INFOS = [info for info in common.optim_db if info.optim_cls.__name__ in NAMESAKES]
every_info = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.optim_cls.__name__)


def test_every_namesake_is_listed():
    assert len(INFOS) == len(NAMESAKES)


@every_info
def test_valid_inputs(info, device):
    cls = getattr(fused_optim, info.optim_cls.__name__)
    inputs = info.optim_inputs_func(device=device, dtype=torch.float64)
    assert inputs
    for given in inputs:
        params = make_params(device, torch.float64, [(4, 7), (9, 3)])
        ours = cls(params, **copy.deepcopy(given.kwargs))
        # Torch's capturable code, and a tensor hyperparameter, compute scalars in fp32.
        theirs = Case(cls.__name__).oracle(clones(params), **copy.deepcopy(given.kwargs))
        in_fp32 = given.kwargs.get("capturable") or "tensor(" in repr(given.kwargs)
        for _ in range(8):
            set_grads(params, copies := params_of(theirs))
            for param in (*params, *copies) if cls is fused_optim.SparseAdam else ():
                param.grad = param.grad.relu().to_sparse()
            ours.step()
            theirs.step()
        limit = 2e-3 if cls is fused_optim.Muon else 1e-4 if in_fp32 else 1e-9
        assert_matches(ours, theirs, rtol=limit, atol=limit)


@every_info
def test_invalid_inputs(info):
    cls = getattr(fused_optim, info.optim_cls.__name__)
    errors = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert errors
    for error in errors:
        params, options = error.optimizer_error_input.params, error.optimizer_error_input.kwargs
        if params is None:
            set_grads(params := make_params(shapes=[(2, 2)]))
        if error.error_on == common.OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with (
                warnings.catch_warnings(action="error"),
                pytest.raises(error.error_type, match=error.error_regex),
            ):
                cls(params, **options)
        elif "sparse" in error.error_regex.lower() and cls is not fused_optim.SparseAdam:
            cls(params, **options).step()  # accepted on purpose
        else:
            optimizer = cls(params, **options)
            with pytest.raises(error.error_type):
                optimizer.step()
