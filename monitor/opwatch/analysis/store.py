"""Parsed events, as Parquet files in the scratch folder."""

from __future__ import annotations

import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opwatch.analysis import sql

SMALL_ROWS = 5000
_REPEATED = ["event", "level", "plugin", "run_id", "name", "kind", "dtype"]
_FILTERED = ["step", "attempt", "event", "level", "serial"]


class Store:
    """A small last file takes the next rows too, so that following a run leaves few files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: list[Path] = []
        self._small: pa.Table | None = None  # what the last file holds

    def prepare(self, table: pa.Table) -> pa.Table | Path:
        """The slow part of `add`, which any thread may do."""
        return table if len(table) < SMALL_ROWS else self._write(table)

    def add(self, rows: pa.Table | Path) -> None:
        if isinstance(rows, Path):
            self._files.append(rows)
            self._small = None
        elif len(rows):
            if self._small is not None:
                rows = pa.concat_tables([self._small, rows]).combine_chunks()
                self._files.pop().unlink()
            self._files.append(self._write(rows))
            self._small = rows if len(rows) < SMALL_ROWS else None

    def selects(self, columns: str = "*") -> list[str]:
        return [f"SELECT {columns} FROM {sql.read_parquet(self._files)}"] if self._files else []

    def _write(self, table: pa.Table) -> Path:
        path = self._folder / f"{uuid.uuid4().hex}.parquet"  # DuckDB keeps footers by their path
        pq.write_table(table, path, use_dictionary=_REPEATED, write_statistics=_FILTERED)
        return path
