"""`--set a.b=c`, and `--set plugins.a=off`, which removes a plugin."""

from __future__ import annotations

from dataclasses import replace

from opwatch.config.limits import MAX_DEPTH, TOO_DEEP
from opwatch.config.mistakes import KeyPlace, Mistakes
from opwatch.config.nodes import Node
from opwatch.config.reader import read_yaml
from opwatch.text import did_you_mean, shorten

_OFF = ("off", "false")


def apply_override(root: Node, override: str, mistakes: Mistakes, option: str = "--set ") -> Node:
    """A new tree, since an alias may share the old one's nodes with another key."""
    place = KeyPlace(option + shorten(override))
    path, equals, text = override.partition("=")
    parts = path.strip().split(".")
    if not equals or not all(parts):
        mistakes.add(place, (), "write KEY=VALUE, like plugins.nan_check.action=warn")
        return root
    if len(parts) > MAX_DEPTH:
        mistakes.stop(place, TOO_DEEP)
    if text.startswith("*"):  # a glob: there is no anchor that it could be an alias of
        value = Node(text, place, text)
    else:
        value = read_yaml(text.encode(errors="surrogateescape"), lambda _: place, mistakes)

    def put(node: Node, rest: list[str]) -> Node:
        if not rest:
            return replace(value, place=place, key_place=place)
        if node.value is not None and not isinstance(node.value, dict):
            holder = ".".join(parts[: -len(rest)]) or "the config"
            mistakes.add(place, (), f"{holder} is not a mapping, so it has no key {rest[0]!r}")
            return node
        children = node.value or {}
        # A key that exists may have dots of its own, like the batch key `inputs.ids`.
        taken = next((n for n in range(len(rest), 1, -1) if ".".join(rest[:n]) in children), 1)
        key = ".".join(rest[:taken])
        names_a_plugin = parts[0] == "plugins" and len(parts) - 1 == len(rest) == taken
        if names_a_plugin and (value.text or "").lower() in _OFF:
            if key not in children:
                mistakes.add(
                    place, (), f"there is no {key!r} to remove{did_you_mean(key, children)}"
                )
            return replace(node, value={k: v for k, v in children.items() if k != key})
        child = children.get(key, Node(None, place, key_place=place))
        return replace(node, value=children | {key: put(child, rest[taken:])})

    return put(root, parts)
