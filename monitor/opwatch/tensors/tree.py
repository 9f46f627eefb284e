"""The tensors inside arguments, outputs and batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opwatch.tensors.containers import children, dotted, rebuild

_LEAVES = (str, int, float, bool, bytes, type(None))


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, _LEAVES):
        return None
    if type(value) is list and value and isinstance(value[0], _LEAVES[:4]):
        # Ids or text, one for each sample: too long to walk at every step.
        return None if isinstance(value[-1], _LEAVES) else children(value)
    return children(value)


def tensors_in(value: Any, key: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor with its dotted key. A bare tensor's key is ""."""
    if isinstance(value, torch.Tensor):
        yield key, value
    elif items := _items(value):
        for name, item in items.items():
            yield from tensors_in(item, dotted(key, name))


def map_tensors(
    value: Any, change: Callable[[str, torch.Tensor], Any], key: str = "", *, copy: bool = False
) -> Any:
    """`value` with `change(key, tensor)` for each tensor.

    A container is rebuilt if something in it changed, or always with `copy`.
    """
    if isinstance(value, torch.Tensor):
        return change(key, value)
    if not (items := _items(value)):
        return value
    changed = {
        name: map_tensors(item, change, dotted(key, name), copy=copy)
        for name, item in items.items()
    }
    if not copy and all(changed[name] is item for name, item in items.items()):
        return value
    try:
        return rebuild(value, changed)
    except TypeError:
        if all(changed[name] is item for name, item in items.items()):
            return value  # a container that cannot be copied, and need not be
        raise
