"""A DuckDB connection of bounded memory, with a scratch folder."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from opwatch.analysis.progress import Progress
from opwatch.errors import OpwatchError

Row = dict[str, Any]
MOST_THREADS = 8  # each has buffers of its own
THREADS = min(MOST_THREADS, duckdb.execute("SELECT current_setting('threads')").fetchall()[0][0])
# What our own queries may hold before they spill to the scratch folder.
MEMORY_LIMIT = f"{256 + 128 * max(THREADS, 2)}MiB"


class Database:
    def __init__(self, progress: Progress | None = None, bounded: bool = True) -> None:
        self.progress = progress or Progress()
        self.scratch = Path(tempfile.mkdtemp(prefix="opwatch-"))
        settings: dict[str, Any] = {
            "temp_directory": str(self.scratch / "spill"),
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "enable_external_file_cache": False,
        }
        if bounded:
            settings |= {"memory_limit": MEMORY_LIMIT, "threads": THREADS}
        self.connection = duckdb.connect(config=settings)
        self.connection.execute("SET enable_progress_bar_print = false")
        self.connection.execute("SET parquet_metadata_cache = true")
        # Not when it is collected: a relation may outlive the run that made it.
        self._owner = os.getpid()
        atexit.register(self._remove_scratch)

    def execute(self, sql: str, *parameters: Any) -> None:
        self.connection.execute(sql, parameters)

    def rows(self, sql: str, *parameters: Any) -> list[Row]:
        cursor = self.connection.execute(sql, parameters)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def column(self, sql: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self.connection.execute(sql, parameters).fetchall()]

    def close(self) -> None:
        self.connection.close()
        self._remove_scratch()
        atexit.unregister(self._remove_scratch)

    def _remove_scratch(self) -> None:
        if os.getpid() == self._owner:
            shutil.rmtree(self.scratch, ignore_errors=True)


@contextmanager
def for_command(bounded: bool = True) -> Iterator[Database]:
    """A database whose errors, such as a mistake in SQL or a full disk, have no traceback."""
    try:
        with closing(Database(bounded=bounded)) as database:
            yield database
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if isinstance(error, BrokenPipeError):  # `| head`; typer ends quietly
            raise
        raise OpwatchError(str(error).strip()) from None
