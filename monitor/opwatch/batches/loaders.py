"""Sends every DataLoader through `batches()`, for scripts that never import opwatch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from opwatch.batches.feed import Batches, Feed


class LoaderBatches(Batches):
    """Stands in for a DataLoader's own iterator."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_source"), name)


def watched_iter(feed: Feed) -> Any:
    original = DataLoader.__iter__

    def __iter__(loader: DataLoader[Any]) -> Iterator[Any]:
        batches = original(loader)
        return LoaderBatches(feed, batches, None) if feed.is_loop_asking() else batches

    return __iter__
