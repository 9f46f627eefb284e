"""Hand records to the writer thread, and report what it could not write."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opwatch.plugin import Context, Quota, Spool
from opwatch_plugins.dump.config import DumpConfig
from opwatch_plugins.dump.parquet import ParquetFiles
from opwatch_plugins.dump.records import Parameter, Samples
from opwatch_plugins.dump.text import TextFile


class Writer:
    def __init__(self, config: DumpConfig, context: Context) -> None:
        self._config, self._context = config, context
        self._open: tuple[ParquetFiles | TextFile, Spool] | None = None
        self._counts: Counter[str] = Counter()
        self.stopped = self._warned_of_drops = False

    def put(self, records: Sequence[Samples | Parameter]) -> None:
        """Queue all of the records, or drop them all."""
        if not records or self.stopped:
            return
        files, spool = self._open = self._open or self._start()
        size = sum(record.nbytes for record in records)
        queued = spool.put(partial(_write, files, records), size, self._config.when_full == "wait")
        for record in records:
            kind, count = (
                ("samples", len(record.rows)) if isinstance(record, Samples) else ("params", 1)
            )
            self._counts[kind if queued else f"dropped_{kind}"] += count

    def check(self) -> None:
        """Tell once of dropped records. Stop, with one event, if the thread has failed."""
        dropped = self._counts["dropped_samples"] + self._counts["dropped_params"]
        if dropped and not self._warned_of_drops:
            self._warned_of_drops = True
            message = "the queue is full, so records are dropped; dump_summary will count them"
            self._context.log.warning("dump_dropped", message=message)
        if self.stopped or self._open is None or (error := self._open[1].error) is None:
            return
        self.stopped = True
        if isinstance(error, Quota.Spent):
            limit = int(self._config.max_bytes or 0)
            reason, cause = "max_bytes", f"max_bytes ({limit}) is reached"
        else:
            reason, cause = "write_failed", f"writing to {self._folder} failed: {error}"
        message = f"the dump stops and training goes on: {cause}"
        self._context.log.warning("dump_stopped", reason=reason, message=message)

    def flush(self) -> None:
        if self._open is not None:
            self._open[1].flush()
        self.check()

    def close(self) -> dict[str, int]:
        """Returns how much was queued and dropped."""
        if self._open is not None:
            self._open[1].close()
        self.check()
        keys = ("samples", "params", "dropped_samples", "dropped_params")
        return {key: self._counts[key] for key in keys}

    @property
    def _folder(self) -> Path:
        return self._context.run_dir / self._context.name  # the thread makes it: that can fail

    def _start(self) -> tuple[ParquetFiles | TextFile, Spool]:
        config, folder, rank = self._config, self._folder, self._context.rank
        quota = Quota(config.max_bytes or math.inf)
        # Earlier attempts count, or a job that keeps restarting fills the disk.
        if config.max_bytes:
            kinds = ("fields", "params", "part")
            earlier = [path for kind in kinds for path in folder.rglob(f"{kind}-{rank:03d}-*")]
            quota.left -= sum(path.stat().st_size for path in earlier)
        files: ParquetFiles | TextFile
        if config.format == "text":
            files = TextFile(folder, rank, config.mode == "simple", quota)
        else:
            files = ParquetFiles(folder, rank, self._context.attempt, quota)
        return files, Spool(files.flush, config.flush_seconds, config.queue_bytes)


def _write(files: ParquetFiles | TextFile, records: Sequence[Samples | Parameter]) -> None:
    for record in records:
        files.add(record)
