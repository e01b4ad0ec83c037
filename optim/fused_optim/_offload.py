"""`offload=True`: arrays in pinned host memory, which a GPU's kernels read and write in place.

Nothing orders the host's own use of that memory with those kernels, so it must `wait` first.
"""

import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim._dtensors import local, placed_like
from fused_optim._rule import Group

# Torch's pinned allocator rounds up to a power of two, so it serves only arrays smaller than this.
_OWN_PAGES_FROM = 64 * 1024
_PORTABLE_AND_MAPPED = 3


class _Cuda:
    """All that offloading asks of a GPU."""

    def drives(self, param: Tensor) -> bool:
        return param.is_cuda

    def synchronize(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def is_pinned(self, array: Tensor) -> bool:
        return array.is_pinned()

    def small_buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def pin(self, address: int, size: int, device: torch.device) -> None:
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(device):
            torch.cuda.check_error(runtime.cudaHostRegister(address, size, _PORTABLE_AND_MAPPED))

    def unpin(self, address: int, device: torch.device) -> None:
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(device):
            torch.cuda.check_error(runtime.cudaHostUnregister(address))


cuda = _Cuda()


class _Pages(NamedTuple):
    memory: mmap.mmap
    address: int
    device: torch.device
    process: int


# Pages that no tensor uses any more, and that a queued kernel still may.
_retired: list[_Pages] = []


def applies(group: Group, param: Tensor) -> bool:
    return bool(group.get("offload")) and cuda.drives(param)


def holds(array: Tensor) -> bool:
    """Whether a GPU can step this array in the host's memory."""
    part = local(array)
    return bool(part.is_cpu and (part.numel() == 0 or cuda.is_pinned(part)))


def alias(array: Tensor) -> Any:
    """Another tensor on the same memory."""
    return placed_like(array, local(array).detach())


def wait(params: Iterable[Tensor]) -> None:
    """For every stream, since a step runs on whichever is current."""
    for device in {param.device for param in params if cuda.drives(param)}:
        if not cuda.is_capturing():  # nothing runs meanwhile
            cuda.synchronize(device)


def zeros_like(form: Tensor, device: torch.device) -> Tensor:
    """For the kernels of `device`. `form` is a dense tensor, which may be on the meta device."""
    size = form.numel() * form.itemsize
    buffer = cuda.small_buffer(size) if size < _OWN_PAGES_FROM else _own_pages(size, device)
    array = torch.empty(0, dtype=form.dtype, device="cpu")
    return array.set_(buffer.untyped_storage(), 0, form.shape, form.stride())


def _own_pages(size: int, device: torch.device) -> Tensor:
    _free_retired()
    try:
        # The mapping is shared, so a forked data loader makes no copy of it.
        memory = mmap.mmap(-1, size)
        lent = memoryview(memory)
        buffer = torch.frombuffer(lent, dtype=torch.uint8)
        cuda.pin(buffer.data_ptr(), size, device)
    except (OSError, RuntimeError) as error:
        raise torch.OutOfMemoryError(
            f"fused_optim: offload=True could not pin {size:,} more bytes of host memory ({error})."
            ' Use state_dtype="int8", or offload fewer parameter groups. Nothing was changed.'
        ) from error
    pages = _Pages(memory, buffer.data_ptr(), device, os.getpid())
    # The storage holds `lent` for as long as any view of it lives.
    weakref.finalize(lent, _retire, pages).atexit = False
    return buffer


def _retire(pages: _Pages) -> None:
    if pages.process == os.getpid():  # a forked child may not use CUDA
        _retired.append(pages)
        _free_retired()


def _free_retired() -> None:
    while _retired and not cuda.is_capturing():  # waiting would spoil the graph
        pages = _retired.pop()
        cuda.synchronize(pages.device)
        cuda.unpin(pages.address, pages.device)


class Loans(dict[int, weakref.ref[Tensor]]):
    """The offloaded arrays in checkpoints that are still held. As in torch they are views of the
    live state, so while there are any, a step must not return before it is complete."""

    def lend(self, state: dict[str, Any]) -> dict[str, Any]:
        return {
            key: self._view_of(value) if isinstance(value, Tensor) and holds(value) else value
            for key, value in state.items()
        }

    def _view_of(self, array: Tensor) -> Any:
        key = id(part := local(view := alias(array)))
        self[key] = weakref.ref(part, lambda _: self.pop(key, None))
        return view
