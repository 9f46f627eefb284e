"""Where records go: the event log, Parquet files, TensorBoard."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from opwatch.plugin import Context, ParquetParts, Spool
from opwatch_plugins.tensor_stats.config import TensorStatsConfig
from opwatch_plugins.tensor_stats.records import Records
from opwatch_plugins.tensor_stats.tensorboard import Board, import_tensorboard

EVENTS_PER_STEP = 256  # on average; `format: auto` turns to Parquet above this
QUEUE_BYTES = 64 << 20
_RECORD_BYTES = 512  # of Python objects, beside its row


class Output:
    def __init__(self, config: TensorStatsConfig, context: Context) -> None:
        self._config, self._context = config, context
        self._parts: ParquetParts | None = None
        self._board: Board | None = None
        self._spool: Spool | None = None
        self._unlogged: Records | None = None  # the latest of training that went to Parquet
        self._stopped = False
        if config.tensorboard:
            import_tensorboard()  # fails before training starts

    def put(self, records: Records) -> None:
        config, context = self._config, self._context
        folder = context.run_dir / context.name
        count = records.first_position + len(records.sources)
        too_many = config.format == "auto" and count > EVENTS_PER_STEP * config.every_steps
        if self._parts is None and (config.format == "parquet" or too_many):
            self._parts = ParquetParts(folder, f"stats-{context.rank:03d}-{context.attempt:03d}")
            context.log.info("tensor_stats_files", step=records.step, folder=context.name)
        if self._parts is None:
            for fields in records.events():
                context.log.info("tensor_stats", step=records.step, **fields)
        else:
            self._queue(partial(_add, self._parts, records, context.attempt, context.rank), records)
            if records.training:
                self._unlogged = records
        if config.tensorboard and records.training:
            # pandas skips a folder that starts with "_" when it reads the one above.
            self._board = self._board or Board(folder / "_tensorboard" / f"rank-{context.rank:03d}")
            self._queue(partial(self._board.add, records), records)
        self._check()

    def take_unlogged(self) -> list[dict[str, Any]]:
        records, self._unlogged = self._unlogged, None
        return [] if records is None else [{"step": records.step, **e} for e in records.events()]

    def flush(self) -> None:
        if self._spool is not None:
            self._spool.flush()
        self._check()

    def close(self) -> None:
        if self._spool is not None:
            if self._board is not None:
                self._spool.put(self._board.close, 0)
            self._spool.close()
        self._check()

    def _queue(self, job: Callable[[], None], records: Records) -> None:
        self._spool = self._spool or Spool(self._flush, self._config.flush_seconds, QUEUE_BYTES)
        self._spool.put(job, records.rows.nbytes + _RECORD_BYTES * len(records.sources))

    def _flush(self) -> None:
        for files in (self._parts, self._board):
            if files is not None:
                files.flush()

    def _check(self) -> None:
        if self._spool is not None and self._spool.error is not None and not self._stopped:
            self._stopped = True
            message = f"no more statistics go to files, and training goes on: {self._spool.error}"
            self._context.log.warning("tensor_stats_stopped", message=message)


def _add(parts: ParquetParts, records: Records, attempt: int, rank: int) -> None:
    parts.add(records.table(attempt, rank))
