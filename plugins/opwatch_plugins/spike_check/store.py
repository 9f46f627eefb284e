"""Writes each sample's loss to Parquet, on a thread and up to a cap."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from opwatch.plugin import Context, ParquetParts, Quota, SampleLosses, Spool

VERSION = 1
_SCHEMA = pa.schema(
    {
        "schema_version": pa.int32(),
        "attempt": pa.int32(),
        "step": pa.int64(),
        "rank": pa.int32(),
        "id": pa.string(),
        "dataset_index": pa.int64(),
        "row": pa.int64(),
        "loss": pa.float32(),
        "count": pa.int64(),
        "batch": pa.int32(),
        "start": pa.int64(),
        "stop": pa.int64(),
    }
)
_SECONDS = 5.0  # for which rows are gathered, and then as long for their file
_GATHERED_ROWS, _ROW_BYTES, _QUEUE_BYTES = 1 << 16, 128, 64 << 20


class Store:
    def __init__(self, context: Context, max_bytes: float) -> None:
        self._context, self._max_bytes = context, max_bytes
        self._is_stopped = not max_bytes
        self._gathered: list[tuple[int, int, tuple[Any, ...]]] = []
        self._rows, self._since = 0, time.monotonic()
        self._files: tuple[ParquetParts, Spool] | None = None

    def add(self, step: int, batch: int, losses: SampleLosses) -> None:
        if self._is_stopped:
            return
        names = losses.ids, losses.dataset_indices, losses.rows, losses.spans
        self._gathered.append((step, batch, (*names, losses.loss, losses.count)))
        self._rows += len(losses.loss)
        if self._rows >= _GATHERED_ROWS or time.monotonic() - self._since > _SECONDS:
            self._queue()

    def flush(self) -> None:
        self._queue()
        if self._files is not None:
            self._files[1].flush()
        self._check()

    def close(self) -> None:
        self._queue()
        if self._files is not None:
            self._files[1].close()
        self._check()

    def _queue(self) -> None:
        gathered, size, context = self._gathered, self._rows * _ROW_BYTES, self._context
        self._gathered, self._rows, self._since = [], 0, time.monotonic()
        if not gathered:
            return
        if self._files is None:
            stem = f"samples-{context.rank:03d}-{context.attempt:03d}"
            parts = ParquetParts(context.run_dir / context.name, stem, Quota(self._max_bytes))
            self._files = parts, Spool(parts.flush, _SECONDS, _QUEUE_BYTES)
        parts, spool = self._files
        spool.put(partial(_write, parts, gathered, context.attempt, context.rank), size)
        self._check()

    def _check(self) -> None:
        error = None if self._files is None else self._files[1].error
        if error is not None and not self._is_stopped:
            self._is_stopped = True
            why = "they have reached samples_mb" if isinstance(error, Quota.Spent) else error
            message = f"no more samples' losses are stored, and the checks go on: {why}"
            self._context.log.warning("samples_stopped", message=message)


def _write(
    parts: ParquetParts, gathered: list[tuple[int, int, tuple[Any, ...]]], attempt: int, rank: int
) -> None:
    steps, batches, columns = zip(*gathered, strict=True)
    *names, losses, counts = zip(*columns, strict=True)
    ids, indices, rows, spans = ([item for part in each for item in part] for each in names)
    sizes = list(map(len, losses))
    texts = [None if i is None else str(i).encode(errors="backslashreplace").decode() for i in ids]
    with np.errstate(over="ignore"):
        loss = np.concatenate(losses).astype(np.float32)
    values = [
        *(np.full(len(rows), each) for each in (VERSION, attempt)),
        np.repeat(steps, sizes),
        np.full(len(rows), rank),
        *(texts, indices, rows, loss, np.concatenate(counts), np.repeat(batches, sizes)),
        *([span and span[end] for span in spans] for end in (0, 1)),
    ]
    parts.add(pa.table(values, schema=_SCHEMA))
