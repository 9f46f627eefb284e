"""A run folder, opened as views in one schema of a database."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opwatch.analysis import columns, event_files, parts, sql
from opwatch.analysis.database import Database, Row
from opwatch.analysis.wording import counted, ranges
from opwatch.errors import OpwatchError
from opwatch.events.folder import EVENT_FILES

_KEYS = columns.WHERE | {"plugin": "VARCHAR"}


class Folder:
    """Has every view but `events`, and `log`: the events other than statistics, as they are."""

    def __init__(
        self,
        database: Database,
        path: str | os.PathLike[str],
        schema: str = "main",
        unneeded: Collection[str] = (),
    ) -> None:
        """`unneeded` columns of `stats` may be left null, which makes the reading quicker."""
        self.database, self.schema, self.path = database, schema, _run_dir(Path(path).expanduser())
        absolute = self.path.absolute()
        self.damaged_files: list[str] = []
        database.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        files = sorted(absolute.glob(EVENT_FILES))
        logged_stats, log, self.damaged_lines = event_files.parse(
            database, files, database.scratch / schema, unneeded
        )
        self._view("logged_stats", logged_stats)
        self._view("log", log)
        self._read_attempts()

        database.progress.stage("reading Parquet files")
        stats = parts.find(absolute, parts.STATS, {*columns.STATS}, self.damaged_files)
        self.fields = parts.find(absolute, parts.FIELDS, {*columns.SAMPLE}, self.damaged_files)
        self.params = parts.find(absolute, parts.PARAMS, {*columns.PARAM}, self.damaged_files)
        self._event_views()
        logged = f"SELECT {', '.join(_KEYS | columns.STATS)} FROM {schema}.logged_stats"
        for name, own, selects in (
            ("stats", columns.STATS, [logged, *parts.selects(stats)]),
            ("fields", columns.SAMPLE, parts.selects(self.fields)),
            ("params", columns.PARAM, parts.selects(self.params)),
        ):
            every = sql.union([sql.no_rows(_KEYS | own), *selects])
            self._view(name, self.latest(name, every, "training" in own))

    def latest(self, name: str, select: str, evaluates: bool) -> str:
        """The rows of `select` that no later attempt has replaced.

        An evaluation logged at step N shows the weights that step N - 1 left.
        """
        if max(self.attempts) == 0:
            return select
        training, table = "training" if evaluates else "true", f"{self.schema}_latest_{name}"
        ended = f"FROM {self.schema}.log WHERE event = 'step' AND plugin IS NULL"
        self.database.execute(
            f"""CREATE OR REPLACE TABLE {table} AS
            SELECT step AS at_step, trains, max(attempt) AS last FROM (
                SELECT step, {training} AS trains, attempt FROM ({select})
                UNION ALL SELECT step, true, attempt {ended}
                UNION ALL SELECT step + 1, false, attempt {ended}
            ) GROUP BY ALL"""
        )
        return f"""FROM ({select}) AS every SEMI JOIN {table} AS latest
            ON every.step = latest.at_step AND every.attempt = latest.last
            AND latest.trains = {"every.training" if evaluates else "true"}"""

    def problems(self) -> dict[str, Any]:
        return {
            "damaged_lines": [asdict(damage) for damage in self.damaged_lines],
            "damaged_files": self.damaged_files,
            "missing_ranks": self.missing_ranks,
        }

    def notices(self) -> list[str]:
        """What could not be read, in words."""
        notices = []
        for damage in self.damaged_lines:
            more = ", ..." if damage.count > len(damage.first_lines) else ""
            notices.append(
                f"{damage.file}: skipped {counted(damage.count, 'damaged or unfinished line')} "
                f"(line {', '.join(map(str, damage.first_lines))}{more})"
            )
        if self.damaged_files:
            count = counted(len(self.damaged_files), "damaged file")
            notices.append(f"skipped {count}, the first being {self.damaged_files[0]}")
        if self.missing_ranks:
            notices.append(f"no events of rank {ranges(self.missing_ranks)} of {self.world_size}")
        for plugin in sorted({path.parent.name for path in self.path.glob(parts.TEXT_DUMPS)}):
            notices.append(f"{plugin}/ is in the text format, which is not read; use Parquet")
        return notices

    def _read_attempts(self) -> None:
        seen = self.database.rows(
            f"""SELECT attempt, list(DISTINCT rank) AS ranks
            FROM (
                SELECT attempt, rank FROM {self.schema}.log
                UNION SELECT attempt, rank FROM {self.schema}.logged_stats
            ) GROUP BY attempt ORDER BY attempt"""
        )
        if not seen:
            damaged = sum(damage.count for damage in self.damaged_lines)
            why = f"; it has {counted(damaged, 'damaged line')}" if damaged else " yet"
            raise OpwatchError(f"{self.path} holds no events{why}")
        self.attempts: list[int] = [row["attempt"] for row in seen]
        starts = self.database.column(
            f"""SELECT data FROM {self.schema}.log WHERE event = 'start' AND plugin IS NULL
            ORDER BY attempt DESC, rank LIMIT 1"""
        )
        self.start: Row = json.loads(starts[0]) if starts else {}
        self.ranks: list[int] = sorted(seen[-1]["ranks"])
        self.world_size: int = max(self.start.get("world_size", 0), self.ranks[-1] + 1)
        self.missing_ranks = sorted({*range(self.world_size)} - {*self.ranks})

    def _event_views(self) -> None:
        log = f"{self.schema}.log"
        steps = f"""SELECT step, rank, attempt, timestamp, {", ".join(columns.STEP)}
            FROM {log} WHERE event = 'step' AND plugin IS NULL"""
        self._view("steps", self.latest("steps", steps, evaluates=False))
        self._view(
            "findings",
            f"""SELECT step, coalesce(try_cast(data->>'rank_' AS INTEGER), rank) AS rank, attempt,
                plugin, timestamp, level, message, {_unpacked(columns.FINDING)}
            FROM {log} WHERE event = 'nonfinite'""",
        )
        quant = f"""SELECT {", ".join(_KEYS)}, {_unpacked(columns.QUANT)}
            FROM {log} WHERE event = 'quant_stats'"""
        self._view("quant", self.latest("quant", quant, evaluates=False))
        balance = f"""SELECT step, unnest(ranks) AS rank, attempt, plugin, strategy, training,
                position, unnest(sizes_before) AS size_before, unnest(sizes_after) AS size_after,
                unnest(costs_before) AS cost_before, unnest(costs_after) AS cost_after,
                unnest(weights) AS weight,
                unnest([list_contains(borrowed, r) FOR r IN ranks]) AS borrowed,
                samples_moved, bytes_moved
            FROM (
                SELECT step, attempt, plugin, {_unpacked(columns.BALANCE)}
                FROM {log} WHERE event = 'balance'
            )"""
        self._view("balance", self.latest("balance", balance, evaluates=True))

    def _view(self, name: str, select: str) -> None:
        self.database.execute(f"CREATE VIEW {self.schema}.{name} AS {select}")


def _unpacked(wanted: Mapping[str, str]) -> str:
    return f"unnest(json_transform(data, {sql.literal(json.dumps(wanted))}))"


def _run_dir(path: Path) -> Path:
    if path.is_file() and path.match(EVENT_FILES):
        return path.parent
    if not path.is_dir():
        reason = "it is a file" if path.exists() else "there is no such folder"
        raise OpwatchError(f"{path} is not a run folder: {reason}")
    if not any(path.glob(EVENT_FILES)):
        below = max(path.glob(f"*/{EVENT_FILES}"), key=os.path.getmtime, default=None)
        hint = f"; the latest run in it is {below.parent}" if below else ""
        raise OpwatchError(f"{path} is not a run folder: it has no {EVENT_FILES}{hint}")
    return path
