"""Takes one level of a container apart, and puts it together again."""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def is_keyed_jagged(value: Any) -> bool:
    """TorchRec's KeyedJaggedTensor, known by its methods."""
    kind = type(value)
    return hasattr(kind, "lengths") and hasattr(kind, "keys") and hasattr(kind, "values")


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) or is_keyed_jagged(value)


def is_list(value: Any) -> bool:
    """A sequence that is neither text nor a named tuple."""
    if isinstance(value, torch.Tensor | str | bytes | bytearray | range):
        return False
    return isinstance(value, Sequence) and not hasattr(value, "_fields")


def like(template: Any, items: list[Any]) -> Any:
    return items if type(template) is list else type(template)(items)


def dotted(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def children(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by name or position. None for anything else."""
    if type(node) is dict:  # The plain containers come first, since most calls are for them.
        return node.copy()
    if type(node) is tuple or type(node) is list:
        return dict(enumerate(node))
    if is_array(node) or isinstance(node, str):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if is_list(node):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (field.name for field in dataclasses.fields(node))
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    return None


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """A container like `node` that holds `items`."""
    if isinstance(node, Mapping):
        if not isinstance(node, dict):
            return type(node)(items)  # type: ignore[call-arg]
        if isinstance(node, defaultdict):
            return type(node)(node.default_factory, items)
        # A subclass may have any constructor, and may mirror its items as attributes.
        clone = copy.copy(node)
        for name, item in items.items():
            clone[name] = item
            if name in getattr(clone, "__dict__", ()):
                vars(clone)[name] = item
        return clone
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return tuple.__new__(type(node), items.values())
    if isinstance(node, list | tuple | deque):
        return type(node)(items.values())
    if is_list(node):
        return like(node, list(items.values()))
    clone = copy.copy(node)  # `replace` would run __post_init__ on these values again.
    for name, item in items.items():
        object.__setattr__(clone, name, item)
    return clone
