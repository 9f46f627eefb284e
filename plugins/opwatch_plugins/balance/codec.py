"""Turn a batch into JSON and a list of tensors, and back. Nothing is pickled or imported."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from opwatch import OpwatchError
from opwatch.plugin import Batch, Layout, is_keyed_jagged

_PLAIN = frozenset({type(None), bool, int, float, str})
_JSON = json.JSONEncoder(separators=(",", ":"))
_COLLECTIONS = (list, tuple, deque, set, frozenset)
# What a class must derive from to be built from each kind of node.
_BASES: dict[str, type | tuple[type, ...]] = {
    "items": _COLLECTIONS,
    "mapping": Mapping,
    "enum": enum.Enum,
    "path": PurePath,
}


class Unsendable(OpwatchError):
    """A value has no form on the wire."""


def weights_of(keyed_jagged: Any) -> torch.Tensor | None:
    return getattr(keyed_jagged, "weights_or_none", lambda: None)()


def dumps(tree: Any) -> bytes:
    return _JSON.encode(tree).encode()


def spec(tensor: torch.Tensor) -> list[Any]:
    """What the receiver needs to allocate `tensor`."""
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), int(tensor.is_cuda)]


def skeleton(batch: Batch) -> Any:
    """The containers of a batch, with None for every field."""
    try:
        return batch.replace(dict.fromkeys(batch.fields)).data
    except (TypeError, ValueError) as error:
        raise Unsendable(f"a container cannot be built from its items alone: {error}") from error


def encode_batch(batch: Batch, tensors: list[torch.Tensor]) -> list[Any]:
    fields = {key: encode(value, tensors) for key, value in batch.fields.items()}
    return [encode(skeleton(batch), tensors), fields]


def decode_batch(tree: list[Any], tensors: Iterator[torch.Tensor], layout: Layout) -> Batch:
    fields = {key: decode(node, tensors) for key, node in tree[1].items()}
    return Batch.from_fields(decode(tree[0], tensors), fields, layout)


def encode(value: Any, tensors: list[torch.Tensor]) -> Any:
    """A JSON-ready tree. The tensors that it refers to are appended to `tensors`, in order."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value, tensors)
    if isinstance(value, np.ndarray | np.generic):
        return _encode_array(value, tensors)
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    name = _name(type(value))
    if is_keyed_jagged(value):
        parts = [list(value.keys()), value.values(), value.lengths(), weights_of(value)]
        return ["keyed", name, *_encode_all(parts, tensors)]
    if isinstance(value, enum.Enum):
        return ["enum", name, encode(value.value, tensors)]
    if isinstance(value, PurePath):
        return ["path", name, str(value)]
    if isinstance(value, Mapping):
        if hasattr(type(value), "batch_dims"):
            raise Unsendable("a TensorDict would lose its batch_size; yield its to_dict() instead")
        return ["mapping", name, *_encode_all((x for kv in value.items() for x in kv), tensors)]
    if isinstance(value, _COLLECTIONS):
        return ["items", name, *_encode_all(value, tensors)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return ["dataclass", name, {key: encode(getattr(value, key), tensors) for key in names}]
    raise Unsendable(f"a {type(value).__qualname__} cannot be sent without pickle")


def _encode_all(values: Iterable[Any], tensors: list[torch.Tensor]) -> list[Any]:
    return [encode(value, tensors) for value in values]


def _encode_tensor(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> list[Any]:
    if tensor.grad_fn is not None:
        raise Unsendable("a tensor inside an autograd graph would lose its gradient on the way")
    if tensor.is_nested:
        samples = _encode_all(tensor.detach().unbind(), tensors)
        return ["nested", int(tensor.layout == torch.jagged), *samples]
    if tensor.layout == torch.sparse_coo:
        merged = tensor.detach().coalesce()
        parts = _encode_all([merged.indices(), merged.values()], tensors)
        return ["sparse", list(tensor.shape), *parts]
    if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise Unsendable(f"a tensor with {tensor.layout} on {tensor.device} cannot be sent")
    if type(tensor) is torch.Tensor and not tensor.is_quantized:
        tensors.append(tensor)
        return ["tensor", int(tensor.requires_grad)]
    kind = "quantized tensor" if tensor.is_quantized else type(tensor).__qualname__
    raise Unsendable(f"a {kind} cannot be sent without pickle")


def _encode_array(value: Any, tensors: list[torch.Tensor]) -> list[Any]:
    array = np.asarray(value)
    if array.dtype.names:
        raise Unsendable("a structured array cannot be sent without pickle")
    if array.dtype.hasobject:
        return ["objects", list(array.shape), *_encode_all(array.flat, tensors)]
    raw = np.require(array.reshape(-1), requirements=["C", "W"]).view(np.uint8)
    tensors.append(torch.from_numpy(raw))
    return ["scalar" if isinstance(value, np.generic) else "array", array.dtype.str, array.shape]


def decode(node: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if not isinstance(node, list):
        return node
    kind, head, *rest = node
    if kind == "tensor":
        return next(tensors).requires_grad_(bool(head))
    if kind in ("array", "scalar"):
        array = next(tensors).numpy().view(head).reshape(rest[0])
        return array[()] if kind == "scalar" else array
    if kind == "bytes":
        return bytes.fromhex(head)
    if kind == "dataclass":
        instance: Any = object.__new__(_find(head, kind))
        for key, item in rest[0].items():
            object.__setattr__(instance, key, decode(item, tensors))
        return instance
    return _build(kind, head, [decode(item, tensors) for item in rest])


def _build(kind: str, head: Any, items: list[Any]) -> Any:
    if kind == "nested":
        return torch.nested.nested_tensor(items, layout=torch.jagged if head else torch.strided)
    if kind == "sparse":
        return torch.sparse_coo_tensor(items[0], items[1], head, check_invariants=False)
    if kind == "objects":
        return np.fromiter(items, dtype=object, count=len(items)).reshape(head)
    cls = _find(head, kind)
    if kind == "keyed":
        named = zip(("keys", "values", "lengths", "weights"), items, strict=True)
        return cls(**{name: item for name, item in named if item is not None})
    if kind == "mapping":
        pairs = dict(zip(items[::2], items[1::2], strict=True))
        if not issubclass(cls, dict):
            return cls(pairs)
        mapping = cls.__new__(cls)  # a subclass may have any constructor
        for key, item in pairs.items():
            mapping[key] = item
        return mapping
    if kind == "items":
        return tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)
    return cls(items[0])


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


@cache
def _find(name: str, kind: str) -> Any:
    """The class called `name` among those that this process has already defined."""
    waiting: list[type] = [object]
    seen = set()
    while waiting:
        cls = waiting.pop()  # the newest first, should a function have defined it twice
        if id(cls) in seen:
            continue
        seen.add(id(cls))
        if cls.__qualname__ == name.partition(":")[2] and _name(cls) == name and _fits(cls, kind):
            return cls
        waiting += type.__subclasses__(cls)
    raise OpwatchError(
        f"a batch from another rank holds a {name}, which this rank has not imported"
    )


def _fits(cls: type, kind: str) -> bool:
    if kind == "dataclass":
        return dataclasses.is_dataclass(cls)
    return hasattr(cls, "lengths") if kind == "keyed" else issubclass(cls, _BASES[kind])
