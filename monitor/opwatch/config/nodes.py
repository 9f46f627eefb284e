"""The tree that files, dicts and overrides all become before they are validated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opwatch.config.limits import MAX_BYTES, MAX_DEPTH, MAX_NODES, TOO_DEEP, TOO_LONG, TOO_MANY
from opwatch.config.mistakes import KeyPlace, Mistakes


@dataclass(frozen=True, slots=True)
class Node:
    value: Any  # a dict of nodes, a list of nodes, or a leaf
    place: KeyPlace | None = None
    text: str | None = None  # a leaf as it was typed, since `1.10` may turn out to be a name
    key_place: KeyPlace | None = None


def from_python(config: Mapping[str, Any], mistakes: Mistakes) -> Node:
    nodes = text = 0

    def convert(value: Any, depth: int) -> Node:
        nonlocal nodes, text
        nodes += 1
        if isinstance(value, str | bytes):
            text += len(value)
        elif isinstance(value, Mapping):
            text += sum(len(str(key)) for key in value)
        if nodes > MAX_NODES:
            mistakes.stop(None, TOO_MANY)
        if text > MAX_BYTES:
            mistakes.stop(None, TOO_LONG)
        if not isinstance(value, Mapping | list | tuple):
            return Node(value, text=str(value) if type(value) in (int, str) else None)
        if depth > MAX_DEPTH:
            mistakes.stop(None, TOO_DEEP)
        if isinstance(value, Mapping):
            nodes += len(value)
            return Node({str(key): convert(item, depth + 1) for key, item in value.items()})
        return Node([convert(item, depth + 1) for item in value])

    return convert(config, 1)
