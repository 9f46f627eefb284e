"""The iterators of a DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_INDEX = "_next_index"


class LoaderSetup(NamedTuple):
    dataset: Any
    collate: Callable[[Any], Any]
    #: It makes batches of samples, as against passing on the data set's items.
    collates: bool
    has_workers: bool
    worker_init: Callable[[int], None] | None
    start_method: str | None


def loader_setup(iterator: Any) -> LoaderSetup | None:
    """None unless the data set is map-style."""
    if iterator._dataset_kind != torch.utils.data.dataloader._DatasetKind.Map:
        return None
    workers = getattr(iterator, "_workers", ())
    return LoaderSetup(
        iterator._dataset,
        iterator._collate_fn,
        iterator._auto_collation,
        bool(iterator._num_workers),
        getattr(iterator, "_worker_init_fn", None),
        workers[0]._start_method if workers else None,
    )


def next_task(iterator: Any) -> tuple[object, int]:
    """The pass over the sampler, and the number under which its next indices go to a worker."""
    return iterator._sampler_iter, getattr(iterator, "_send_idx", 0)


def open_tasks(iterator: Any) -> set[int] | None:
    """Those whose batches the loop has not got yet. None without workers."""
    return set(iterator._task_info) if hasattr(iterator, "_task_info") else None


@contextmanager
def collating_with(iterator: Any, collate: Callable[[Any], Any]) -> Iterator[None]:
    """For a loader without workers."""
    fetcher = iterator._dataset_fetcher
    before, fetcher.collate_fn = fetcher.collate_fn, collate
    try:
        yield
    finally:
        fetcher.collate_fn = before
