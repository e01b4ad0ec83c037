"""`register()` with torch.distributed, between two processes on the loopback interface."""

import os
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed import autograd, rpc
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fused_optim
from fused_optim import functional

TIMEOUT = 60
OPTIONS = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "AdamW": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {"rho": 0.5},
    "Adamax": {"betas": (0.5, 0.9)},
    "RMSprop": {"centered": True},
    "Rprop": {"etas": (0.3, 1.5)},
}


def in_two_processes(function):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Importing takes most of the time, and a fork server does it once for all the processes.
    mp.set_forkserver_preload(["torch._dynamo", "torch.distributed.optim", "fused_optim"])
    context = mp.start_processes(start, (function, port), 2, join=False, start_method="forkserver")
    deadline = time.monotonic() + 2 * TIMEOUT
    try:
        while not context.join(1):
            assert time.monotonic() < deadline, "the processes did not finish"
    finally:
        for process in context.processes:
            process.kill()


def start(rank, function, port):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    function(rank, f"tcp://127.0.0.1:{port}")


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
    ).double()


def batch(step, rank):
    generator = torch.Generator().manual_seed(2 * step + rank)
    return torch.randn(5, 4, dtype=torch.float64, generator=generator)


def trained_by_torch(name, ranks):
    model = make_model()
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.05, **OPTIONS[name])
    for step in range(3):
        optimizer.zero_grad()
        model(torch.cat([batch(step, rank) for rank in ranks])).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def parameter_references(model):
    return [rpc.RRef(param) for param in model.local_value().parameters()]


def forward(model, inputs):
    return model.local_value()(inputs)


def over_rpc(rank, address):
    from torch.distributed.optim import DistributedOptimizer

    options = rpc.TensorPipeRpcBackendOptions(
        init_method=address, rpc_timeout=TIMEOUT, num_worker_threads=4, _transports=["uv"]
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:  # the owner of the parameters need not register
        functional.register()
        for name in OPTIONS:
            model = rpc.remote("worker1", make_model)
            params = rpc.rpc_sync("worker1", parameter_references, (model,))
            cls = getattr(fused_optim, name)
            optimizer = DistributedOptimizer(cls, params, lr=0.05, **OPTIONS[name])
            assert optimizer.is_functional_optim
            for step in range(3):
                with autograd.context() as context:
                    outputs = rpc.rpc_sync("worker1", forward, (model, batch(step, 0)))
                    autograd.backward(context, [outputs.square().mean()])
                    optimizer.step(context)
            assert_close([param.to_here() for param in params], trained_by_torch(name, [0]))
    rpc.shutdown(timeout=TIMEOUT)


def overlapped_with_ddp(rank, address):
    dist.init_process_group("gloo", address, timedelta(seconds=TIMEOUT), world_size=2, rank=rank)
    functional.register()
    for name in OPTIONS:
        model = DistributedDataParallel(make_model())
        model._register_fused_optim(getattr(fused_optim, name), lr=0.05, **OPTIONS[name])
        for step in range(3):
            model.zero_grad()
            model(batch(step, rank)).square().mean().backward()
        assert_close(list(model.parameters()), trained_by_torch(name, [0, 1]))
    del model  # torch 2.11 can hang if it outlives the process group
    dist.destroy_process_group()


def test_distributed_optimizer_over_rpc():
    in_two_processes(over_rpc)


def test_ddp_steps_during_backward():
    in_two_processes(overlapped_with_ddp)
