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
        self._views, seen = [], set()
        for prefix, table in tables:
            self._views.append(table.values())
            for name, tensor in table.items():
                self.slots.append((table, name, tensor))
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    key = prefix + name
                    while key in self.named:
                        key += "'"
                    self.named[key] = tensor
        self._tensors = [tensor for _, _, tensor in self.slots]

    def is_current(self) -> bool:
        """A module may replace a tensor without any hook, so this has to look."""
        now = list(chain.from_iterable(self._views))
        return len(now) == len(self._tensors) and all(map(is_, now, self._tensors))
