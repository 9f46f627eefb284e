"""`opwatch.load_run`."""

from __future__ import annotations

import html
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from duckdb import DuckDBPyRelation

from opwatch.analysis import events_view
from opwatch.analysis.database import Database
from opwatch.analysis.folder import Folder

VIEWS = (
    *("events", "steps", "findings", "problems", "samples"),
    *("stats", "quant", "balance", "fields", "params"),
)


class Run:
    """A run folder as it was when `load_run` opened it."""

    #: The [views](query.md#views), as DuckDB relations.
    events: DuckDBPyRelation
    steps: DuckDBPyRelation
    findings: DuckDBPyRelation
    problems: DuckDBPyRelation
    samples: DuckDBPyRelation
    stats: DuckDBPyRelation
    quant: DuckDBPyRelation
    balance: DuckDBPyRelation
    fields: DuckDBPyRelation
    params: DuckDBPyRelation

    def __init__(self, folder: Folder) -> None:
        self._folder, self._database = folder, folder.database
        #: The folder.
        self.path: Path = folder.path
        #: What could not be read: damaged lines and files, missing ranks.
        self.notices: list[str] = folder.notices()

    def __getattr__(self, name: str) -> DuckDBPyRelation:
        """A view is made when it is asked for, since its files are checked then."""
        if name not in VIEWS:
            raise AttributeError(f"a run has no {name!r}; its views are {', '.join(VIEWS)}")
        return self.sql(f"FROM {name}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *VIEWS]

    def sql(
        self, query: str, params: Sequence[Any] | Mapping[str, Any] | None = None
    ) -> DuckDBPyRelation:
        """A query over the views. `params` fill its `?` or `$name`."""
        with self._database.progress.shown():
            self._folder.check(views_named(query))
        known, self.notices = self.notices, self._folder.notices()
        _warn(self.path, [notice for notice in self.notices if notice not in known])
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

    def _repr_html_(self) -> str:
        """A notebook shows the report's page, in a frame that cannot reach the notebook."""
        from opwatch.analysis.report import page, verdict

        self._folder.check(["stats"])
        content = html.escape(page.render(self._folder, verdict.reach(self._folder)).decode())
        style = "width:100%;height:720px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{content}"></iframe>'


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder for queries. Needs neither torch nor a GPU."""
    database = Database(bounded=False)
    try:
        with database.progress.shown():
            run = Run(open_views(database, path))
    except BaseException:
        database.close()
        raise
    _warn(run.path, run.notices)
    return run


def open_views(database: Database, path: str | os.PathLike[str]) -> Folder:
    folder = Folder(database, path)
    events_view.create(database)
    return folder


def views_named(query: str) -> set[str]:
    return {*VIEWS} & {*re.findall(r"\w+", query.lower())}


def _warn(path: Path, notices: list[str]) -> None:
    for notice in notices:
        warnings.warn(f"{path}: {notice}", stacklevel=3)
