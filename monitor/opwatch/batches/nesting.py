"""Find the fields in a nesting of containers, and put new ones in their places."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opwatch.batches import values
from opwatch.errors import OpwatchError
from opwatch.tensors.containers import children, dotted, is_array, is_list, rebuild


def substitute(node: Any, old: Mapping[str, Any], new: Mapping[str, Any], key: str = "") -> Any:
    """`node`, whose fields are `old`, with those of `new` in their places."""
    if key in old and old[key] is node:
        return new.get(key, node)
    items = children(node)
    if items is None:
        return new.get(key, node)
    return rebuild(
        node, {name: substitute(item, old, new, dotted(key, name)) for name, item in items.items()}
    )


class FieldFinder:
    """Flattens batches into dotted keys.

    A list may hold fields (`[images, labels]`) or one item for each sample (`[text, text]`), and
    only the sizes tell which. Where they fit both readings, the last clear one at that key holds.
    """

    def __init__(self, named: Iterable[str], unsized: Iterable[str]) -> None:
        """`named` keys are known to be fields. The length of an `unsized` one is no batch size."""
        self._unsized = frozenset(unsized)
        self._named = frozenset(named)
        self._holds_samples: dict[str, bool] = {}

    def fields(self, data: Any, size: int | None = None) -> dict[str, Any]:
        if not is_array(data) and children(data) is None:
            return {}
        found: dict[str, Any] = {}
        for key, value in self._flatten(data, "", size):
            if key in found:
                raise OpwatchError(f"two fields of the batch have the key {key!r}")
            found[key] = value
        return found

    def _flatten(self, node: Any, key: str, size: int | None) -> Iterator[tuple[str, Any]]:
        nodes = list(self._descend(node, key))
        inner_sizes = {k: self._size_as_fields(v, k) for k, v in nodes if is_list(v)}
        if size is None and inner_sizes:
            size = self._size(nodes, inner_sizes)
        for k, value in nodes:
            if k in inner_sizes and not self._read_as_samples(value, k, inner_sizes[k], size):
                for index, item in enumerate(value):
                    yield from self._flatten(item, dotted(k, index), size)
            else:
                yield k, value

    def _descend(self, node: Any, key: str) -> Iterator[tuple[str, Any]]:
        """The leaves under `node`, and the lists that may hold samples."""
        items = None if is_list(node) and self._may_hold_samples(node, key) else children(node)
        if items is None:
            yield key, node
        else:
            for name, item in items.items():
                yield from self._descend(item, dotted(key, name))

    def _may_hold_samples(self, node: Any, key: str) -> bool:
        if key in self._named or not any(map(_is_compound, node)):
            return True
        if any(name.startswith(f"{key}.") for name in self._named):
            return False
        if not key and (self._named or isinstance(node, tuple)):
            return False
        if not key and len({getattr(item, "shape", ())[1:] for item in node}) > 1:
            return False
        return len({_kind(item) for item in node if item is not None}) == 1

    def _size_as_fields(self, node: Any, key: str) -> int | None:
        """The batch size if the items of `node` are fields, or None if they cannot be."""
        if key in self._named or not any(map(_is_compound, node)):
            return None
        sizes = {values.count(leaf) for item in node for leaf in _leaves(item)}
        return sizes.pop() if len(sizes) == 1 else None

    def _size(self, nodes: list[tuple[str, Any]], inner_sizes: dict[str, int | None]) -> int | None:
        options = []
        for key, value in nodes:
            if key not in self._unsized and (size := values.count(value)) is not None:
                options.append({size, inner_sizes.get(key)} - {None})
        common = set.intersection(*options) if options else set()
        if len(common) == 1:
            return common.pop()
        return next((sizes.pop() for sizes in options if len(sizes) == 1), None)

    def _read_as_samples(self, node: Any, key: str, inner: int | None, size: int | None) -> bool:
        """Whether the list `node` holds samples."""
        if inner is None or (size is not None and (len(node) == size) != (inner == size)):
            holds_samples = inner is None or len(node) == size
            if node:
                self._holds_samples[key] = holds_samples
            return holds_samples
        if key in self._holds_samples:
            return self._holds_samples[key]
        if not key or isinstance(node, tuple):
            return False
        if len(node) == 1 or not any(map(is_array, _leaves(node))):
            return True
        # Samples that agree on their first axis are a coincidence, except for images' channels.
        shapes = {getattr(item, "shape", ()) for item in node}
        return len(node) == size and len(shapes) > 1 and all(len(shape) == 3 for shape in shapes)


def _is_compound(item: Any) -> bool:
    return not isinstance(item, str | int | float) and (
        values.count(item) is not None or children(item) is not None
    )


def _kind(item: Any) -> object:
    """What the samples of one list have in common."""
    if isinstance(item, Mapping):
        return frozenset(item)
    return type(item), getattr(item, "dtype", None), getattr(item, "ndim", None)


def _leaves(node: Any) -> Iterator[Any]:
    items = children(node)
    if items is None or (is_list(node) and not any(map(_is_compound, node))):
        yield node
    else:
        for item in items.values():
            yield from _leaves(item)
