"""Lightning's and Fabric's wrappers behave as the optimizer inside them does."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.core.optimizer import LightningOptimizer

import fused_optim
from copies import through_a_file
from helpers import assert_identical, clones, make_params, snapshot, train


@pytest.fixture(params=["Fabric", "Lightning"])
def wrap(request):
    if request.param == "Lightning":
        return LightningOptimizer
    return Fabric(accelerator="cpu").setup_optimizers


def test_grad_norm(wrap):
    optimizer = fused_optim.AdamW(params := make_params(), max_grad_norm=1.0)
    wrapper = wrap(optimizer)
    train(optimizer)
    norm = torch.nn.utils.get_total_norm([param.grad for param in params])
    torch.testing.assert_close(wrapper.grad_norm, norm)


def test_step_inside_ema_weights_is_refused(wrap):
    optimizer = fused_optim.AdamW(make_params(), ema_decay=0.5)
    train(optimizer)
    with wrap(optimizer).ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        optimizer.step()


def test_loading_and_adding_a_group_reach_the_optimizer(wrap):
    params = make_params()
    train(saved := fused_optim.AdamW([{"params": params[:2]}, {"params": params[2:]}]))
    copies = clones(params)
    wrapper = wrap(optimizer := fused_optim.AdamW(copies[:2], max_grad_value=100.0))
    wrapper.add_param_group({"params": copies[2:]})
    wrapper.load_state_dict(through_a_file(saved))
    train(saved, optimizer)
    assert_identical(snapshot(optimizer), snapshot(saved))
