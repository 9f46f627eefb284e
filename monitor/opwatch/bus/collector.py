"""Keeps Python's garbage collector out of the middle of a pass.

The records of ops live until backward. A collection before then would count them as long-lived,
and enough of those set off a full collection, which can take longer than a step.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

ROOM = 30_000  # new objects, of which each op leaves a handful


class Collector:
    def __init__(self) -> None:
        self._own_threshold: int | None = None

    def postpone(self) -> None:
        young, *older = gc.get_threshold()
        if 0 < young < ROOM:
            self._own_threshold = young
            gc.set_threshold(ROOM, *older)

    def resume(self) -> None:
        young, *older = gc.get_threshold()
        if self._own_threshold is not None and young == ROOM:  # else the script has set its own
            gc.set_threshold(self._own_threshold, *older)
        self._own_threshold = None

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Between passes, so that the script's cycles, and their tensors, go as soon as ever."""
        postponed = self._own_threshold is not None
        self.resume()
        try:
            yield
        finally:
            if postponed:
                self.postpone()
