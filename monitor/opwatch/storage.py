"""Bulk output for plugins: a writer thread with a bounded queue, and crash-safe Parquet files."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opwatch.errors import OpwatchError

PART_BYTES = 64 << 20


class Spool:
    """Runs jobs in order on a thread, and calls `flush` within `flush_seconds` of each.

    The first exception ends the work for good: it is kept in `error`, and later jobs are ignored.
    """

    def __init__(self, flush: Callable[[], None], flush_seconds: float, max_bytes: int) -> None:
        self.error: Exception | None = None
        self._flush, self._seconds, self._max_bytes = flush, flush_seconds, max_bytes
        self._jobs: deque[tuple[Callable[[], None], int, float]] = deque()  # the running one too
        self._bytes, self._closing = 0, False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="opwatch-writer", daemon=True)
        self._thread.start()

    def put(self, job: Callable[[], None], size: int, wait: bool = True) -> bool:
        """Queue a job that holds `size` bytes. False if the queue is full and `wait` is not set.

        The queue is also full while the thread is `flush_seconds` behind, which bounds what a
        kill can lose. An empty queue takes a job of any size.
        """
        with self._changed:
            while self._jobs and (
                self._bytes + size > self._max_bytes
                or time.monotonic() - self._jobs[0][2] > self._seconds
            ):
                if not wait:
                    return False
                self._changed.wait()
            if self.error is None:
                self._jobs.append((job, size, time.monotonic()))
                self._bytes += size
                self._changed.notify_all()
        return True

    def close(self) -> None:
        """Finish every job, flush, and end the thread."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._wait(None):
                deadline = self._jobs[0][2] + self._seconds
                # After a slow flush the jobs are overdue, and still should share the next one.
                deadline = max(deadline, time.monotonic() + self._seconds / 2)
                self._run_next()
                while (left := deadline - time.monotonic()) > 0 and self._wait(left):
                    self._run_next()
                self._flush()
        except Exception as error:
            with self._changed:
                self.error = error.with_traceback(None)  # the frames hold the data
                self._jobs.clear()
                self._changed.notify_all()

    def _wait(self, seconds: float | None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing, seconds)
            return bool(self._jobs)

    def _run_next(self) -> None:
        self._jobs[0][0]()
        with self._changed:
            self._bytes -= self._jobs.popleft()[1]
            self._changed.notify_all()


class Quota:
    """The bytes that some files may still take."""

    class Spent(OpwatchError):
        """The next record does not fit."""

    def __init__(self, left: float = float("inf")) -> None:
        self.left = left


class ParquetParts:
    """Gathers tables into files `STEM-NNNNNN.parquet`, each whole from the moment it appears.

    A column stays in later files, as nulls. A column that changes its type starts a new file.
    """

    def __init__(self, folder: Path, stem: str, quota: Quota | None = None) -> None:
        self._folder, self._stem, self._quota = folder, stem, quota or Quota()
        self._schema = pa.schema([])
        self._tables: list[pa.Table] = []
        self._bytes = self._parts = 0
        pa.array([0])  # imports pandas, which must not race with a DataLoader's fork on a thread

    def add(self, table: pa.Table) -> None:
        try:
            self._schema = pa.unify_schemas([self._schema, table.schema])
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            self.flush()
            self._schema = table.schema
        self._tables.append(table)
        self._bytes += table.get_total_buffer_size()
        if self._bytes >= min(PART_BYTES, self._quota.left):
            self.flush()

    def flush(self) -> None:
        """Write what was added. Past the quota, write the rows that fit and raise `Quota.Spent`."""
        if not self._tables:
            return
        tables, self._tables, self._bytes = [self._schema.empty_table(), *self._tables], [], 0
        table = pa.concat_tables(tables, promote_options="default")
        rows, data = len(table), _encode(table)
        while rows and data.size > self._quota.left:
            rows = min(int(rows * 0.9 * max(self._quota.left, 0) / data.size), rows - 1)
            data = _encode(table.slice(0, rows))
        if rows:
            self._publish(data)
        if rows < len(table):
            raise Quota.Spent

    def _publish(self, data: pa.Buffer) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        name = f"{self._stem}-{self._parts:06d}"
        unfinished = self._folder / f".{name}.tmp"  # no reader takes it for data
        try:
            with unfinished.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._folder / f"{name}.parquet")
        except OSError:
            with suppress(OSError):
                unfinished.unlink()
            raise
        self._parts += 1
        self._quota.left -= data.size


def _encode(table: pa.Table) -> pa.Buffer:
    # Dictionaries and statistics help with the flat columns, and only slow tensors down.
    flat = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=flat, write_statistics=flat)
    return sink.getvalue()
