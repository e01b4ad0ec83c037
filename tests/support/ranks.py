"""A pool of processes on loopback, kept for many tests."""

import atexit
import datetime
import functools
import gc
import multiprocessing.connection
import os
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.tensor import DTensor

TIMEOUT = 120
# Imported once, by the process that all ranks are forked from.
PRELOADED = ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "hypothesis", "pytest"]


def place():
    """Where this rank's tensors belong."""
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def serve(backend, rank, size, rendezvous, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    gc.freeze()  # or each full collection would walk all that was imported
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
        self.size, self.folder, self.backend = size, folder, backend
        self.connections, self.processes = [], []

    def _start(self):
        context = torch.multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        rendezvous = Path(tempfile.mkdtemp(dir=self.folder)) / "rendezvous"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (self.backend, rank, self.size, rendezvous, theirs)
            self.connections.append(ours)
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()

    def run(self, function, *arguments):
        """Calls the function on every rank, each with the same seed.

        A failure may leave the others in a collective, so the next call gets new processes.
        """
        if not self.processes:
            self._start()
        for connection in self.connections:
            connection.send((function, *arguments))
        waiting, failures = list(self.connections), []
        while waiting and not failures:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            failures = [each.recv() for each in ready] if ready else ["timed out"]
            failures = list(filter(None, failures))
            waiting = [each for each in waiting if each not in ready]
        if failures:
            self.close(patience=0)
        assert not failures, "\n".join(failures)

    def close(self, patience=10):
        for connection in self.connections:
            connection.send(None)
        for process in self.processes:
            process.join(patience)
            process.kill()
        self.connections, self.processes = [], []


@functools.cache
def two_ranks():
    """One pool for all the tests of this process. Mark them with `xdist_group("ranks")`."""
    folder = tempfile.TemporaryDirectory()
    ranks = Ranks(2, folder.name)
    atexit.register(folder.cleanup)
    return ranks
