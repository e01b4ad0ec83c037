from collections.abc import Callable, Sequence
from typing import Any

import torch

_Group = dict[str, Any]
_Source = tuple[str | Callable[[_Group], Any] | None, int, float | None]
_Needs = tuple[
    list[tuple[_Group, torch.Tensor, list[str]]],
    list[tuple[_Group, torch.Tensor]],
    torch.device | None,
]

settings: dict[str, float]  # the stages, then the storage options, each with its value when off
cuda_toolkit: str  # its version, or else why the build had none
cuda_architectures: str

class OverlapError(RuntimeError): ...

class Binding:
    def __init__(
        self, rule: str, sources: dict[str, _Source], lists: Callable[[_Group], Any] | None, /
    ) -> None: ...
    def _set_variant(self, key: str, variant: Binding, /) -> None: ...

def step_groups(
    helpers: object,
    bindings: Binding | Sequence[Binding],
    holder: object,
    state: dict[torch.Tensor, Any],
    ready: bool,
    commits: Sequence[Callable[[], object]],
    /,
) -> _Needs | None: ...
def describe_rule(
    name: str, /
) -> tuple[list[str], list[tuple[Any, ...]], bool, bool, bool, int]: ...
def with_form(
    param: torch.Tensor, saved: dict[str, Any], form: list[tuple[str, torch.dtype, bool]], /
) -> dict[str, Any] | None: ...
def supported_isas() -> list[str]: ...
def why_no_kernels(device: torch.device, /) -> str | None: ...
def select_isa(name: str, /) -> None: ...
def load_cuda_on_host(path: str, /) -> None: ...
