"""The parameters or the buffers of the watched models, listed once and again when they change."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

#: A module's live table of buffers or parameters, a name in it, and the tensor that it had.
Slot = tuple[dict[str, Any], str, Tensor | None]


class TensorIndex:
    """`tables` has each module's live table, with the prefix of the paths in it."""

    def __init__(self, tables: Iterable[tuple[str, dict[str, Any]]]) -> None:
        self.slots: list[Slot] = []
        #: Each tensor once, by its first path. One that another model has taken gets a `'`.
        self.named: dict[str, Tensor] = {}
        #: A tensor's name -> its paths that differ from that: it is tied, or its name has a `'`.
        self.other_paths: dict[str, list[str]] = {}
        self._views = []
        names: dict[int, str] = {}
        for prefix, table in tables:
            self._views.append(table.values())
            for name, tensor in table.items():
                self.slots.append((table, name, tensor))
                if tensor is None:
                    continue
                path = key = prefix + name
                if id(tensor) not in names:
                    while key in self.named:
                        key += "'"
                    names[id(tensor)], self.named[key] = key, tensor
                    if key == path:
                        continue
                self.other_paths.setdefault(names[id(tensor)], []).append(path)
        self._tensors = [tensor for _, _, tensor in self.slots]

    def is_current(self) -> bool:
        """A module may replace a tensor without any hook, so this has to look."""
        now = list(chain.from_iterable(self._views))
        return len(now) == len(self._tensors) and all(map(is_, now, self._tensors))
