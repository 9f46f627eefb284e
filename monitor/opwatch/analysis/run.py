"""`opwatch.load_run`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from duckdb import DuckDBPyRelation

from opwatch.analysis import events_view
from opwatch.analysis.database import Database
from opwatch.analysis.folder import Folder

VIEWS = ("events", "steps", "findings", "stats", "quant", "balance", "fields", "params")


class Run:
    """A run folder as it was when it was loaded. Each view is a DuckDB relation."""

    events: DuckDBPyRelation
    steps: DuckDBPyRelation
    findings: DuckDBPyRelation
    stats: DuckDBPyRelation
    quant: DuckDBPyRelation
    balance: DuckDBPyRelation
    fields: DuckDBPyRelation
    params: DuckDBPyRelation

    def __init__(self, database: Database, path: str | os.PathLike[str]) -> None:
        folder = Folder(database, path)
        events_view.create(database)
        self._database = database
        self.path: Path = folder.path
        #: What could not be read: damaged lines and files, missing ranks.
        self.notices: list[str] = folder.notices()
        for view in VIEWS:
            setattr(self, view, self.sql(f"FROM {view}"))

    def sql(
        self, query: str, params: Sequence[Any] | Mapping[str, Any] | None = None
    ) -> DuckDBPyRelation:
        """A query over the views. `params` fill its `?` or `$name`."""
        return self._database.connection.sql(query, params=params)

    def close(self) -> None:
        """Remove the temporary files now, and not when Python exits."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r} with the views {', '.join(VIEWS)}>"


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder for queries. Needs neither torch nor a GPU."""
    database = Database(bounded=False)
    try:
        with database.progress.shown():
            run = Run(database, path)
    except BaseException:
        database.close()
        raise
    for notice in run.notices:
        warnings.warn(f"{run.path}: {notice}", stacklevel=2)
    return run
