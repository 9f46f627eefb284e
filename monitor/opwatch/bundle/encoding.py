"""Batch fields and op arguments as JSON, with their tensors set aside."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opwatch import _torch

VERSION = 1
INDEX_FILE, TENSOR_FILE = "bundle.json", "tensors.safetensors"
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Unfit(Exception):
    """A value cannot go into the bundle, for the reason given."""


class Packer:
    """Every JSON object that it makes has one key, which says what the value is."""

    def __init__(self, room: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._room = room

    def pack_whole(self, value: Any) -> Any:
        """Takes all of `value`, or raises `Unfit` and takes nothing."""
        found: list[Tensor] = []
        packed = self._pack(value, found)
        size = sum(tensor.numel() * tensor.element_size() for tensor in found)
        if size > self._room:
            raise Unfit(f"its {size / 2**20:,.1f} MiB would pass the size cap")
        self._room -= size
        for tensor in found:
            self.tensors[str(len(self.tensors))] = _storable(tensor)
        return packed

    def _pack(self, value: Any, found: list[Tensor]) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            numeric = value.ndim and value.dtype.kind in "biufc"
            value = torch.from_numpy(np.array(value)) if numeric else value.tolist()
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, Tensor):
            return self._pack_tensor(value, found)
        if isinstance(value, float | complex):
            return {"complex" if isinstance(value, complex) else "float": repr(value)}
        if isinstance(value, list | tuple):
            return [self._pack(item, found) for item in value]
        if isinstance(value, Mapping):
            return {"mapping": {str(key): self._pack(item, found) for key, item in value.items()}}
        if isinstance(value, _CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        raise Unfit(f"a {type(value).__name__} cannot be stored without pickle")

    def _pack_tensor(self, tensor: Tensor, found: list[Tensor]) -> Any:
        if tensor.is_nested:
            return [self._pack_tensor(part, found) for part in tensor.detach().unbind()]
        if tensor.is_meta or tensor.is_quantized or _torch.has_own_dispatch(type(tensor)):
            raise Unfit(f"the values of this {type(tensor).__name__} cannot be read")
        if tensor.layout is not torch.strided:
            entries = tensor.detach().to_sparse().coalesce()
            parts = entries.indices(), entries.values(), tensor.shape
            return {"sparse": self._pack(parts, found)}
        found.append(tensor)
        name = str(len(self.tensors) + len(found) - 1)
        return {"pairs" if tensor.is_complex() else "tensor": name}


def _storable(tensor: Tensor) -> Tensor:
    values = tensor.detach().resolve_conj().resolve_neg()
    values = torch.view_as_real(values) if values.is_complex() else values
    # NumPy asks for huge pages, which halves the time of a large copy into new memory.
    memory = torch.from_numpy(np.empty(max(values.nbytes, values.itemsize), np.uint8))
    return memory.view(values.dtype)[: values.numel()].view(values.shape).copy_(values)


def unpack(packed: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(packed, list):
        return [unpack(item, tensors) for item in packed]
    if not isinstance(packed, dict):
        return packed
    match next(iter(packed.items())):
        case "tensor", name:
            return tensors[name]
        case "pairs", name:
            return torch.view_as_complex(tensors[name])
        case "sparse", parts:
            return torch.sparse_coo_tensor(*unpack(parts, tensors), check_invariants=True)
        case "float", text:
            return float(text)
        case "complex", text:
            return complex(text)
        case "bytes", text:
            return bytes.fromhex(text)
        case "mapping", items:
            return {key: unpack(item, tensors) for key, item in items.items()}
        case "device", _:
            return torch.device("cpu")
        case "torch", name if isinstance(vars(torch).get(name), _CONSTANTS):
            return getattr(torch, name)
    raise ValueError(f"unknown value {packed!r}")
