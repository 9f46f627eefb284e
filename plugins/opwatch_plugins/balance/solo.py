"""Accumulation windows in a single process, where there is nothing to balance."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from opwatch.plugin import Batch


class Solo(Iterator[Batch]):
    """Passes batches on as they are. It fetches ahead only if asked whether one is the last."""

    keeps_count = True

    def __init__(self, batches: Iterator[Batch], span: int) -> None:
        self._batches, self._span = batches, span
        self._ahead: list[Batch] = []
        self._newest: Batch | None = None
        self._count = 0

    def __next__(self) -> Batch:
        batch = self._newest = self._ahead.pop() if self._ahead else next(self._batches)
        self._count += 1
        batch.ends_window = self._count % self._span == 0
        return batch

    def look_past(self, batch: Batch) -> None:
        if batch is self._newest and not batch.ends_window and not self._ahead:
            self._ahead += islice(self._batches, 1)
            batch.ends_window = not self._ahead
