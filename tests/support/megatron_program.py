"""Trains through megatron-core's own optimizer after `install()`, beside torch's AdamW."""

import copy
import os
import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from fused_optim import apex

apex.install()

from megatron.core import parallel_state  # noqa: E402
from megatron.core.distributed import DistributedDataParallelConfig  # noqa: E402
from megatron.core.models.gpt import gpt_layer_specs  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, clip_grads, get_megatron_optimizer  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402


class CpuAsCuda(TorchFunctionMode):
    """Megatron names "cuda" outright, and asserts that gradients are there."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        names_type = function is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if names_type else result


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/meet", world_size=1, rank=0)
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    layers = [torch.nn.Linear(4, 8), gpt_layer_specs.LNImpl(config, 8), torch.nn.Linear(8, 1)]
    model = torch.nn.Sequential(*layers)
    twin = torch.nn.Sequential(
        copy.deepcopy(model[0]), torch.nn.LayerNorm(8), copy.deepcopy(model[2])
    )
    model.config, model.ddp_config = config, DistributedDataParallelConfig()

    # A large eps, or Adam would hide a fault in clipping.
    settings = OptimizerConfig(lr=0.02, adam_eps=0.01, weight_decay=0.1, clip_grad=0.5)
    ours = get_megatron_optimizer(settings, [model])
    assert [type(each.optimizer) for each in ours.chained_optimizers] == [apex.FusedAdam]
    assert clip_grads.l2_norm_impl is apex.amp_C.multi_tensor_l2norm
    assert clip_grads.multi_tensor_scale_impl is apex.amp_C.multi_tensor_scale
    for group in ours.param_groups:  # as Megatron's scheduler does
        group["weight_decay"] = 0.1 * group["wd_mult"]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in twin.parameters()]
    theirs = torch.optim.AdamW(groups, lr=0.02, eps=0.01)

    for step in range(4):
        batch = torch.randn(16, 4)
        for network, optimizer in ((model, ours), (twin, theirs)):
            optimizer.zero_grad()
            (network(batch) - 3).square().mean().backward()
        _, norm, _ = ours.step()
        assert norm > 0.5
        assert_close(torch.tensor(norm), torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5))
        theirs.step()
        if step == 1:
            saved, ours = (
                copy.deepcopy(ours.state_dict()),
                get_megatron_optimizer(settings, [model]),
            )
            ours.load_state_dict(saved)
    assert_close(list(model.parameters()), list(twin.parameters()))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with CpuAsCuda():
        main()
