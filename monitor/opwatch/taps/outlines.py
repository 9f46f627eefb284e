"""A value's containers as a constant of a graph, with each tensor's index in its place."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opwatch.taps.selected import follow

#: The `#` parts of selectors. None takes every tensor.
Picks = tuple[str | None, ...]
#: These stand for a KeyedJaggedTensor, and for anything else that is not a tensor or None.
JAGGED, OTHER = "jagged", "other"

_STAND_IN = torch.empty(0, device="cpu")


def flatten(value: Any) -> tuple[list[Tensor], Any]:
    """The tensors among nested dicts and lists, and the outline."""
    tensors: list[Tensor] = []

    def number(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        tensors.append(leaf)
        return len(tensors) - 1

    return tensors, _map(value, number)


def filled(outline: Any, tensors: dict[int, Tensor]) -> Any:
    """The value again. An empty tensor stands in for each that is not given."""
    return _map(outline, lambda leaf: tensors.get(leaf, _STAND_IN) if type(leaf) is int else leaf)


def picked(outline: Any, picks: Picks) -> list[int]:
    leaves = (leaf for pick in picks for leaf in _leaves(_part(outline, pick)))
    return sorted({leaf for leaf in leaves if type(leaf) is int})


def picks_more_than_tensors(outline: Any, picks: Picks) -> bool:
    return any(
        leaf == JAGGED or (leaf == OTHER and pick is not None)
        for pick in picks
        for leaf in _leaves(_part(outline, pick))
    )


def note(kind: str, outline: Any, indices: list[int]) -> str:
    return repr((kind, outline, indices))


@lru_cache(maxsize=4096)
def read_note(text: str) -> tuple[str, Any, list[int]]:
    return ast.literal_eval(text)  # type: ignore[no-any-return]


def _part(outline: Any, pick: str | None) -> Any:
    if pick is None or (type(outline) is int and pick == "0"):
        return outline
    key, part = follow(outline, pick)
    return None if key is None else part


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _map(item, change) for name, item in value.items()}
    return [_map(item, change) for item in value] if isinstance(value, list) else change(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value
