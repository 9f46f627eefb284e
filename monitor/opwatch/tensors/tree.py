"""The tensors inside arguments, outputs and batches.

PyTorch's pytree is no help here: it takes an unregistered dataclass or mapping for a leaf, and it
visits each item of a long list of ids in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from opwatch.tensors.containers import children, dotted, rebuild

_SCALARS = (str, int, float, bytes, type(None), np.generic)
_SHALLOW, _DEEPEST = 5, 64  # levels of containers


def tensors_in(
    value: Any, key: str = "", whole: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in any nesting of containers, with its dotted key.

    Containers are sequences, mappings, named tuples and dataclasses. A part that `whole` accepts is
    given as it is.
    """
    return _tensors_in(value, key, whole, 0, set())


def _tensors_in(
    value: Any, key: str, whole: Callable[[Any], bool] | None, depth: int, seen: set[int]
) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor) or (whole is not None and whole(value)):
        yield key, value
    elif not _is_flat(value) and (items := _entered(value, depth, seen)):
        for name, item in items.items():
            yield from _tensors_in(item, dotted(key, name), whole, depth + 1, seen)


def map_tensors(
    value: Any, change: Callable[[str, torch.Tensor], Any], key: str = "", *, copy: bool = False
) -> Any:
    """`value` with `change(key, tensor)` for each tensor.

    A container is rebuilt if something in it changed, or with `copy` unless it is empty.
    """
    return _mapped(value, change, key, copy, 0, set())


def _mapped(
    value: Any,
    change: Callable[[str, torch.Tensor], Any],
    key: str,
    copy: bool,
    depth: int,
    seen: set[int],
) -> Any:
    if isinstance(value, torch.Tensor):
        return change(key, value)
    if _is_flat(value):
        return value.copy() if copy and type(value) is list else value
    if not (items := _entered(value, depth, seen)):
        return value
    changed = {
        name: _mapped(item, change, dotted(key, name), copy, depth + 1, seen)
        for name, item in items.items()
    }
    if not copy and all(changed[name] is item for name, item in items.items()):
        return value
    try:
        return rebuild(value, changed)
    except Exception:
        if all(changed[name] is item for name, item in items.items()):
            return value  # The container cannot be copied, and need not be.
        raise


def _entered(value: Any, depth: int, seen: set[int]) -> dict[Any, Any] | None:
    """Deep down, each container is entered once, since a tree's nodes may know their parents."""
    if depth > _SHALLOW:
        if depth > _DEEPEST or id(value) in seen:
            return None
        seen.add(id(value))
    return children(value)


def _is_flat(value: Any) -> bool:
    """Whether it is a scalar, or a list or tuple of nothing but scalars."""
    if type(value) is not list and type(value) is not tuple:
        return isinstance(value, _SCALARS)
    if not (value and isinstance(value[0], _SCALARS)):
        return False
    # Lists of ids or text are long, so their items' types are gathered without a loop in Python.
    return all(issubclass(kind, _SCALARS) for kind in set(map(type, value)))
