"""How large a config may be."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from opwatch.config.mistakes import KeyPlace, Mistakes

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 100_000
TOO_DEEP = f"the config is nested more than {MAX_DEPTH} levels deep"
TOO_MANY = f"the config has more than {MAX_NODES:,} nodes"
TOO_LONG = "the config has more than 1 MiB of text"
QUOTE_GLOBS = 'a value that starts with * needs quotes, like "*.weight"'


@dataclass(slots=True)
class _Extent:
    """What an alias of a node would add."""

    nodes_before: int = 0
    size: int | None = None  # None until the node has ended
    height: int = 1
    text_before: int = 0
    text: int = 0  # characters


def check_limits(
    events: Iterator[Any], locate: Callable[[int], KeyPlace], mistakes: Mistakes
) -> None:
    """A pass of its own, which builds nothing and so refuses quickly."""
    nodes = text = 0
    entered: list[_Extent] = []  # the collections that are being read
    anchors: dict[str | None, _Extent] = {}
    for event in events:
        kind, height = type(event), 0
        if kind is yaml.ScalarEvent:
            nodes, text = nodes + 1, text + len(event.value)
            anchors[event.anchor] = _Extent(size=1, height=0, text=len(event.value))
        elif kind is yaml.AliasEvent:
            target = anchors.get(event.anchor)
            if target is None or target.size is None:
                problem = "contains itself" if target else f"has no anchor; {QUOTE_GLOBS}"
                mistakes.stop(locate(event.start_mark.line), f"the alias *{event.anchor} {problem}")
            nodes, text, height = nodes + target.size, text + target.text, target.height
        elif isinstance(event, yaml.CollectionStartEvent):
            entered.append(_Extent(nodes_before=nodes, text_before=text))
            anchors[event.anchor] = entered[-1]
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            left = entered.pop()
            left.size, height = nodes - left.nodes_before, left.height
            left.text = text - left.text_before
        if height and entered:
            entered[-1].height = max(entered[-1].height, height + 1)
        if nodes > MAX_NODES or text > MAX_BYTES:
            problem = TOO_MANY if nodes > MAX_NODES else TOO_LONG
            mistakes.stop(locate(event.start_mark.line), f"{problem}, with its aliases expanded")
        if len(entered) + height > MAX_DEPTH:
            mistakes.stop(locate(event.start_mark.line), TOO_DEEP)
