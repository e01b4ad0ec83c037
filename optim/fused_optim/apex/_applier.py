"""apex's way of calling a multi-tensor function."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class MultiTensorApply:
    """Passes `chunk_size` on. The functions in `amp_C` ignore it: the kernels plan their own."""

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self,
        op: Callable[..., Result],
        noop_flag_buffer: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        *args: Any,
    ) -> Result:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(65536)
