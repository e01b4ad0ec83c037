from collections.abc import Callable
from typing import Any

import torch

_Group = dict[str, Any]
_Source = tuple[str | Callable[[_Group], Any] | None, int, float | None]
_Needs = tuple[
    list[tuple[_Group, torch.Tensor, list[str]]],
    list[tuple[_Group, torch.Tensor]],
    torch.device | None,
]

stage_names: list[str]
torch_version: str
cuda_architectures: str

class Binding:
    def __init__(
        self, rule: str, options: dict[str, _Source], stages: dict[str, _Source], /
    ) -> None: ...
    def step(
        self, optimizer: object, state: dict[torch.Tensor, Any], ready: bool, /
    ) -> _Needs | None: ...

def describe_rule(name: str, /) -> dict[str, list[str]]: ...
def supported_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def load_cuda_on_host(path: str, /) -> None: ...
