"""Takes one level of a container apart, and puts it together again."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, UserList, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def is_keyed_jagged(value: Any) -> bool:
    """Whether it is TorchRec's KeyedJaggedTensor, which `tensors_in` does not enter."""
    kind = type(value)
    return hasattr(kind, "lengths") and hasattr(kind, "keys") and hasattr(kind, "values")


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) or is_keyed_jagged(value)


def is_graph(value: Any) -> bool:
    """torch_geometric's Data, HeteroData or Batch."""
    return hasattr(type(value), "stores") and hasattr(type(value), "num_nodes")


def graph_prefix(kind: str | tuple[str, ...] | None) -> str:
    """For the fields of one type of node or edge."""
    return "__".join(kind) if isinstance(kind, tuple) else kind or ""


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
    try:
        return _children_by_protocol(node)
    except Exception:  # The user's own code runs here, such as a config that resolves its values.
        return None


def _children_by_protocol(node: Any) -> dict[Any, Any] | None:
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
    if is_graph(node):
        return {key: store[name] for key, store, name in _graph_places(node)}
    return {name: holder[name] for name, holder in _keyed_places(node)} or None


def _graph_places(graph: Any) -> list[tuple[str, Any, str]]:
    prefixed = [(graph_prefix(getattr(store, "_key", None)), store) for store in graph.stores]
    return [(dotted(prefix, name), store, name) for prefix, store in prefixed for name in store]


def _keyed_places(node: Any) -> list[tuple[Any, dict[Any, Any]]]:
    """For an object that only acts as a mapping: its keys, each with the dict that holds it."""
    kind = type(node)
    is_keyed = callable(getattr(kind, "keys", None)) and hasattr(kind, "__getitem__")
    if not is_keyed or isinstance(node, torch.nn.Module) or not hasattr(node, "__dict__"):
        return []
    holders = [*(each for each in vars(node).values() if type(each) is dict), vars(node)]
    found = ((key, next((h for h in holders if key in h), None)) for key in node.keys())  # noqa: SIM118
    return [(key, holder) for key, holder in found if holder is not None]


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """A container like `node` that holds `items`."""
    if type(node) is dict:
        return dict(items)
    if type(node) is tuple or type(node) is list:
        return type(node)(items.values())
    if isinstance(node, Mapping):
        if not isinstance(node, dict | UserDict):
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
    if isinstance(node, list | UserList):
        listed = copy.copy(node)
        listed[:] = items.values()
        return listed
    if isinstance(node, tuple | deque):
        return type(node)(items.values())
    if is_list(node):
        return like(node, list(items.values()))
    clone = copy.copy(node)  # `replace` would run __post_init__ on these values again.
    if dataclasses.is_dataclass(node):
        for name, item in items.items():
            object.__setattr__(clone, name, item)
    elif is_graph(node):
        for key, store, name in _graph_places(clone):
            store[name] = items[key]
    else:
        vars(clone).update({k: v.copy() for k, v in vars(clone).items() if type(v) is dict})
        for name, holder in _keyed_places(clone):
            holder[name] = items[name]
    return clone
