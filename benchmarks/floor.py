"""The time that memory alone needs for a step."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tools.native_build import ROOT, Build


class Sweep(NamedTuple):
    """One pass over the parameters: bytes per element that it reads, and that it writes."""

    read: int
    written: int


@functools.cache
def _stream() -> Any:
    build = Build(ROOT / "build" / "floor")
    # Unlike the library, the floor is compiled for this very CPU.
    source = build.c("benchmarks/floor.c", "-O3", "-march=native", "-fopenmp")
    library = build.link([*build.cc, "-shared", "-fopenmp"], "floor.so", [source])
    build.run(quiet=True)
    stream = ctypes.CDLL(str(library)).stream
    stream.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int]
    return stream


def floor(sweeps: list[Sweep], elements: int, item_size: int, device: str) -> Callable[[], None]:
    if device != "cpu":
        half = sum(sweep.read + sweep.written for sweep in sweeps) * elements // 2
        source, target = torch.ones(2, half // 512 * 512, dtype=torch.uint8, device=device)

        def copy() -> None:
            target.copy_(source)

        return copy

    lines, stream = elements * item_size // 64, _stream()
    arrays = [
        torch.ones(lines * 64, dtype=torch.uint8)
        for _ in range(max(sweep.read for sweep in sweeps) // item_size)
    ]
    addresses = (ctypes.c_void_p * len(arrays))(*(array.data_ptr() for array in arrays))

    def run(arrays: list[torch.Tensor] = arrays) -> None:  # keeps them alive
        for sweep in sweeps:
            stream(
                addresses,
                sweep.read // item_size,
                sweep.written // item_size,
                lines,
                torch.get_num_threads(),
            )

    return run
