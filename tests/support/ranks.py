"""A pool of processes on loopback, kept for all the tests of a module."""

import datetime
import os
import traceback

import torch
import torch.distributed as dist
import torch.multiprocessing

TIMEOUT = 120


def place():
    """Where this rank's tensors belong."""
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def serve(backend, rank, size, rendezvous, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        init_method=f"file://{rendezvous}",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=TIMEOUT / 2),
    )
    while task := connection.recv():
        torch.manual_seed(0)
        try:
            task[0](*task[1:])
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, folder, backend="gloo"):
        context = torch.multiprocessing.get_context("spawn")
        pipes = [context.Pipe() for _ in range(size)]
        self.connections = [ours for ours, _ in pipes]
        self.processes = [
            context.Process(
                target=serve, args=(backend, rank, size, folder / "rendezvous", theirs), daemon=True
            )
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process in self.processes:
            process.start()

    def run(self, function, *arguments):
        """Calls the function on every rank, each with the same seed."""
        for connection in self.connections:
            connection.send((function, *arguments))
        failures = [
            connection.recv() if connection.poll(TIMEOUT) else "timed out"
            for connection in self.connections
        ]
        assert not any(failures), "\n".join(filter(None, failures))

    def close(self):
        for connection, process in zip(self.connections, self.processes, strict=True):
            connection.send(None)
            process.join(10)
            process.kill()
