"""FSDP2 with clipping and a moving average: torchrun --standalone --nproc-per-node 2 fsdp2.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fused_optim as optim

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
fully_shard(model, mesh=mesh)
# The norm is that of the whole model: the step adds up the shards across ranks.
optimizer = optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=1.0, ema_decay=0.9)

torch.manual_seed(dist.get_rank())
for step in range(101):
    inputs = torch.randn(64, 16, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    if step % 20 == 0 and dist.get_rank() == 0:
        norm = optimizer.grad_norm
        print(f"step {step:3}  loss {loss.item():.3f}  gradient norm {norm:.3f}", flush=True)
dist.destroy_process_group()
if device == "cpu":
    # With any optimizer, gloo's threads outlive that call under FSDP2. One that frees a tensor
    # while Python shuts down aborts the process.
    os._exit(0)
