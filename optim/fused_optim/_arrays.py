"""Makes a parameter's state arrays, new or from saved ones, in the form that the kernels take.

An array comes as entries of the state: its own, and for int8 that of its scales.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim import _format1, _formats, _offload
from fused_optim._descriptors import StateTraits
from fused_optim._dtensors import cuts, is_dtensor, local, placed_like, sharded_like

Entries = dict[str, Tensor]


def shape_of(traits: StateTraits, param: Tensor) -> list[int]:
    shape = list(param.shape)
    if traits.mean_over and len(shape) > 1:
        shape[traits.mean_over] = 1
    return shape


def _lines_of(param: Tensor, shape: list[int]) -> Any:
    """An empty tensor with a value for each row or column, sharded as those are."""
    sizes = zip(shape, param.shape, local(param).shape, strict=False)  # a rank may have no part
    part = [here if size == whole else size for size, whole, here in sizes]
    return placed_like(param, local(param).new_empty(part), shape)


def has_whole_blocks(param: Tensor) -> bool:
    """Whether it can have int8 state, whose scales are then sharded as it is."""
    if (scales := _formats.scales_shape(param.shape)) is None:
        return False
    row = len(scales) - 1
    return all(
        dim < row or (dim == row and param.shape[row] % parts == scales[row] % parts == 0)
        for dim, parts in cuts(param).items()
    )


def find_int8_problem(key: str, param: Tensor, state: Mapping[str, Any]) -> str | None:
    codes, scales = state[key], state.get(name := _formats.scales_key(key))
    if scales is None and _format1.is_int8_state_of(param, codes):
        return None
    if codes.shape != param.shape:
        return (
            f"state '{key}' has shape {list(codes.shape)}, "
            f"but the parameter needs {list(param.shape)}"
        )
    if not has_whole_blocks(codes) or (is_dtensor(codes) and not is_dtensor(param)):
        return (
            f"state '{key}' is int8, but this parameter or its shards cut its blocks of 8. "
            "Save torch_state_dict(), which has it as float32"
        )
    if not isinstance(scales, Tensor) or scales.dtype != torch.uint8:
        return f"state '{key}' is int8, but has no uint8 '{name}' beside it"
    if list(scales.shape) != (shape := _formats.scales_shape(param.shape)):
        return f"state '{name}' has shape {list(scales.shape)}, but the parameter needs {shape}"
    return None


def values_of(traits: StateTraits, param: Tensor, state: Mapping[str, Any]) -> Tensor:
    """An array as plain numbers, on the device where it lies."""
    array: Tensor = state[traits.key]
    if array.dtype != torch.int8:
        return array.to_dense() if array.is_sparse else array  # torch's SGD keeps its momentum so
    if (scales := state.get(_formats.scales_key(traits.key))) is None:
        return _format1.decode(array, param.shape)
    values: Tensor = placed_like(
        array, _formats.decode(local(array), local(scales), traits.divides)
    )
    return values


class Array(NamedTuple):
    """One array that is to be made."""

    traits: StateTraits
    param: Tensor
    shape: list[int]
    dtype: torch.dtype
    offloaded: bool

    def new(self, value: float) -> Entries:
        """With `value` everywhere, unless it starts as the parameter."""
        traits, param, _, dtype, _ = self
        entries = self._zeros()
        array = entries[traits.key]
        if traits.key == "master_weight" and dtype == param.dtype:  # only the bits that it lacks
            return entries
        if traits.starts_as_param:
            self._fill(entries, param)
        elif value != 0 and dtype == torch.int8:
            self._fill(entries, torch.full_like(array, value, dtype=torch.float32))
        elif value != 0:
            array.fill_(complex(value, value) if dtype.is_complex else value)
        return entries

    def restored(self, state: Mapping[str, Any]) -> Entries:
        """With the values in `state`, whose own tensors serve if they have the right form."""
        key = self.traits.key
        keys = [key, _formats.scales_key(key)] if self.dtype == torch.int8 else [key]
        saved = {each: state[each] for each in keys if state.get(each) is not None}
        has_format = saved[key].dtype == self.dtype and len(saved) == len(keys)
        if has_format and all(map(self._can_use, saved.values())):
            return {each: _offload.alias(saved[each]) for each in keys} if self.offloaded else saved
        if saved[key].is_cpu:
            _offload.wait([self.param])
        entries = self._replace(shape=list(saved[key].shape))._zeros()
        if has_format and not saved[key].is_sparse:
            return {
                each: array.copy_(sharded_like(array, saved[each].detach()))
                for each, array in entries.items()
            }
        self._fill(entries, values := values_of(self.traits, self.param, state))
        # Format 2 holds all that format 1 did, but for a momentum's infinities.
        was_int8 = saved[key].dtype == self.dtype == torch.int8
        if was_int8 and not self.traits.divides and values.isinf().any():
            return self._replace(dtype=torch.bfloat16).restored({key: values})
        return entries

    def _can_use(self, array: Tensor) -> bool:
        if array.is_sparse or array.is_inference():
            return False
        if not (_offload.holds(array) if self.offloaded else array.device == self.param.device):
            return False
        if self.dtype != torch.int8:
            return array.stride() == self.param.stride()
        return (
            getattr(array, "placements", None) == getattr(self.param, "placements", None)
            and local(array).is_contiguous()
            and local(array).data_ptr() % 16 == 0
        )

    def _zeros(self) -> Entries:
        traits, param, _, dtype, offloaded = self
        if dtype == torch.int8:
            part, shape = local(param).shape, _formats.scales_shape(param.shape) or []
            row = len(shape) - 1
            blocks = [*part[:row], math.prod(part[row:]) // _formats.BLOCK]
            return {
                traits.key: placed_like(param, self._dense(part, dtype), param.shape),
                _formats.scales_key(traits.key): placed_like(
                    param, self._dense(blocks, torch.uint8), shape
                ),
            }
        # With the parameter's strides, so that one index serves both.
        model = _lines_of(param, self.shape) if traits.mean_over else param
        if not offloaded:
            return {traits.key: torch.zeros_like(model, dtype=dtype)}
        form = torch.empty_like(local(model), dtype=dtype, device="meta")
        return {traits.key: placed_like(model, _offload.zeros_like(form, param.device))}

    def _dense(self, shape: Any, dtype: torch.dtype) -> Tensor:
        device = self.param.device
        if not self.offloaded:
            return torch.zeros(shape, dtype=dtype, device=device)
        return _offload.zeros_like(torch.empty(shape, dtype=dtype, device="meta"), device)

    def _fill(self, entries: Entries, values: Tensor) -> None:
        array, *scales = entries.values()
        values = sharded_like(array, values.detach())
        if not scales:
            array.copy_(values)
            return
        if is_dtensor(array):  # the values may be placed otherwise
            values = torch.empty_like(array, dtype=torch.float32).copy_(values)
        _formats.encode(local(values), local(array), local(scales[0]), self.traits.divides)
