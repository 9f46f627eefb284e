"""A run folder, opened as views in one schema of a database."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opwatch.analysis import columns, parts, sql
from opwatch.analysis.attempts import Attempt, take_census
from opwatch.analysis.database import Database, Row
from opwatch.analysis.event_blocks import LOG
from opwatch.analysis.event_files import EventFiles
from opwatch.analysis.parts import Part, Parts
from opwatch.analysis.step_totals import StepTotals
from opwatch.analysis.wording import counted, ranges, some
from opwatch.errors import ConfigError, OpwatchError
from opwatch.events.folder import EVENT_FILES, LEDGER, Seat, read_seats
from opwatch.events.liveness import is_alive

# Of each kind of Parquet file, this much is checked even if its values are not asked for.
CHECKED_BYTES = 64 << 20
_KEYS = columns.WHERE | {"plugin": "VARCHAR"}
# The views that Parquet files add to, with those files and their columns.
_IN_PARTS = {
    "stats": (parts.STATS, columns.STATS),
    "fields": (parts.FIELDS, columns.SAMPLE),
    "params": (parts.PARAMS, columns.PARAM),
    "samples": (parts.SAMPLES, columns.SAMPLE_LOSS),
}
# The views that keep every attempt, with their events. `rank_` is the rank that one is about.
_REPORTED = (("findings", "nonfinite", columns.FINDING), ("problems", "problem", columns.PROBLEM))


class NoEvents(OpwatchError):
    """The folder is a run's, and has nothing to read so far."""


class Folder:
    """The latest run in a folder, or with `FOLDER@N` the run up to attempt N.

    Has every view but `events`, and `log`: the events other than statistics, as they are.
    `notable` is the same without the steps that were applied and had a finite loss.
    `every_steps`, `every_stats` and `every_balance` also hold what a later attempt has replaced.
    Call `check` before reading values from `stats`, `fields` or `params`.
    """

    def __init__(
        self,
        database: Database,
        path: str | os.PathLike[str],
        schema: str = "main",
        unneeded: Collection[str] = (),
        growing: bool = False,
    ) -> None:
        """`unneeded` columns of `stats` may be left null, which makes the reading quicker."""
        self.database, self.schema, self._growing = database, schema, growing
        self.path, self._asked = locate(path)
        self.name = str(self.path) if self._asked is None else f"{self.path}@{self._asked}"
        self.attempts: list[int] = []
        self.step_totals = StepTotals(database, f"{schema}.steps")
        self._views: dict[str, str] = {}
        #: Records from this step on may differ from what they were before the last `refresh`.
        self.changed_from = -math.inf
        database.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        (scratch := database.scratch / schema).mkdir()
        self._absolute = self.path.absolute()
        self._events = EventFiles(database, self._absolute, scratch, unneeded)
        readable = sql.readable(self._absolute, scratch / "run")
        self._parts = {
            view: Parts(readable, pattern, {*own}) for view, (pattern, own) in _IN_PARTS.items()
        }
        self.refresh()

    @property
    def fields(self) -> list[Part]:
        return self._own_parts("fields")

    @property
    def params(self) -> list[Part]:
        return self._own_parts("params")

    def refresh(self) -> bool:
        """Read what is new. Whether there was anything."""
        seats = self._seats()
        # Before the events, or a process that ends in between would seem to have been killed.
        self._alive = {(seat.attempt, seat.rank): is_alive(seat.process) for seat in seats}
        changes = [self._events.read(whole_lines=self._growing)]
        self.database.progress.stage("reading Parquet files")
        changes += [files.scan() for files in self._parts.values()]
        if self.attempts and all(change is None for change in changes):
            return False
        # Only statistics and steps are drawn step by step.
        self.changed_from = min((at for at in changes[:2] if at is not None), default=math.inf)
        self._choose_run(seats)
        self._event_views()
        self.step_totals.forget(self.changed_from)
        for view, files in self._parts.items():
            if not self._growing:  # a refresh has no time for files that it does not need
                files.check(self.database.progress, CHECKED_BYTES)
            self._part_view(view)
        return True

    def check(self, views: Iterable[str] = _IN_PARTS) -> None:
        """Set aside the damaged files of these views."""
        for view in self._parts.keys() & views:
            if self._parts[view].check(self.database.progress):
                self.changed_from = -math.inf
                self._part_view(view)

    def alive(self, rank: int) -> bool | None:
        """Whether that rank of the last attempt still runs, if that can be seen from here."""
        return self._alive.get((self.attempts[-1], rank))

    def latest(self, name: str, select: str, evaluates: bool) -> str:
        """The rows of `select` that no later attempt has replaced.

        An evaluation logged at step N shows the weights that step N - 1 left.
        """
        select = f"FROM ({select}) WHERE attempt IN ({', '.join(map(str, self.attempts))})"
        if len(self.attempts) == 1:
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

    def gaps(self) -> dict[str, Any]:
        return {
            "damaged_lines": [asdict(damage) for damage in self.damaged_lines],
            "damaged_files": self.damaged_files,
            "missing_ranks": self.missing_ranks,
        }

    @property
    def damaged_files(self) -> list[str]:
        return [name for files in self._parts.values() for name in files.damaged()]

    def notices(self) -> list[str]:
        """What could not be read, in words."""
        notices = []
        if others := self.other_runs:
            shown = f"attempt{'s' * bool(self.attempts[1:])} {ranges(self.attempts)}"
            names = some([f"{self.path}@{number}" for number in others[::-1]], 3)
            notices.append(
                f"this is {shown}; the folder holds {counted(len(others), 'other run')}, "
                f"which can be read as {names}"
            )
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

    def _seats(self) -> list[Seat]:
        """The ledger only adds to the events, so the analysis can do without it."""
        with suppress(OSError, ConfigError):
            return list(read_seats(self._absolute))
        return []

    def _choose_run(self, seats: list[Seat]) -> None:
        census = take_census(self._events, seats)
        self.damaged_lines = census.damage
        if not census.attempts:
            damaged = sum(damage.count for damage in self.damaged_lines)
            why = f"; it has {counted(damaged, 'damaged line')}" if damaged else " yet"
            raise NoEvents(f"{self.path} holds no events{why}")
        last = census.attempts.get(max(census.attempts) if self._asked is None else self._asked)
        if last is None:
            known = ranges(census.attempts)
            raise OpwatchError(f"{self.path} has no attempt {self._asked}; it has {known}")
        self.run: list[Attempt] = last.run()
        before, self.attempts = self.attempts, [attempt.number for attempt in self.run]
        if before != self.attempts:
            self.changed_from = -math.inf
        continued = {each.continues.number for each in census.attempts.values() if each.continues}
        parents = {n for n, each in census.attempts.items() if each.only_started(last)}
        #: The last attempt of each.
        self.other_runs = sorted(census.attempts.keys() - continued - parents - {last.number})
        self._stray_ranks: dict[int, list[int]] = {}
        for attempt, rank in census.strays:
            if attempt in self.attempts:
                self._stray_ranks.setdefault(attempt, []).append(rank)
        self.start: Row = next((each.start for each in self.run[::-1] if each.start), {})
        self.ranks: list[int] = last.ranks
        self.world_size: int = max(self.start.get("world_size", 0), self.ranks[-1] + 1)
        self.missing_ranks = sorted({*range(self.world_size)} - {*self.ranks})

    def _own_parts(self, view: str) -> list[Part]:
        return [part for part in self._parts[view].sound() if part.attempt in self.attempts]

    def _part_view(self, view: str) -> None:
        own = _KEYS | _IN_PARTS[view][1]
        logged = [f"SELECT {', '.join(own)} FROM {self.schema}.logged_stats"] * (view == "stats")
        every = sql.union([sql.no_rows(own), *logged, *parts.selects(self._own_parts(view))])
        if view == "stats":
            self._view("every_stats", every)
        self._view(view, self.latest(view, every, "training" in own))

    def _event_views(self) -> None:
        log, own = f"{self.schema}.log", f"attempt IN ({', '.join(map(str, self.attempts))})"
        for attempt, ranks in self._stray_ranks.items():
            own += f" AND NOT (attempt = {attempt} AND rank IN ({', '.join(map(str, ranks))}))"
        self._view("notable", f"FROM ({self._events.notable()}) WHERE {own}")
        routine = f"FROM ({self._events.steps()}) WHERE {own}"
        self._view("log", sql.union([f"FROM {self.schema}.notable", routine]))
        self._view("logged_stats", f"FROM ({self._events.stats()}) WHERE {own}")
        steps = f"""SELECT step, rank, attempt, timestamp, {", ".join(columns.STEP)}
            FROM {log} WHERE event = 'step' AND plugin IS NULL"""
        self._view("every_steps", steps)
        self._view("steps", self.latest("steps", steps, evaluates=False))
        for view, event, fields in _REPORTED:
            self._view(
                view,
                f"""SELECT step, coalesce(try_cast(data->>'rank_' AS INTEGER), rank) AS rank,
                    attempt, plugin, timestamp, level, message, {sql.unpacked(fields)}
                {self._named(event)}""",
            )
        quant = f"""SELECT {", ".join(_KEYS)}, {sql.unpacked(columns.QUANT)}
            {self._named("quant_stats")}"""
        self._view("quant", self.latest("quant", quant, evaluates=False))
        balance = f"""SELECT step, unnest(ranks) AS rank, attempt, plugin, strategy, training,
                position, unnest(sizes_before) AS size_before, unnest(sizes_after) AS size_after,
                unnest(costs_before) AS cost_before, unnest(costs_after) AS cost_after,
                unnest(weights) AS weight,
                unnest([list_contains(borrowed, r) FOR r IN ranks]) AS borrowed,
                samples_moved, bytes_moved
            FROM (
                SELECT step, attempt, plugin, {sql.unpacked(columns.BALANCE)}
                {self._named("balance")}
            )"""
        self._view("every_balance", balance)
        self._view("balance", self.latest("balance", balance, evaluates=True))

    def _named(self, event: str) -> str:
        """Most runs lack most events, and a query that names no file is planned much sooner."""
        if event not in self._events.names:
            return f"FROM ({sql.no_rows(LOG)})"
        return f"FROM {self.schema}.notable WHERE event = '{event}'"

    def _view(self, name: str, select: str) -> None:
        if self._views.get(name) != select:
            self.database.execute(f"CREATE OR REPLACE VIEW {self.schema}.{name} AS {select}")
            self._views[name] = select


def locate(given: str | os.PathLike[str]) -> tuple[Path, int | None]:
    """The folder, and the attempt that follows an `@`. A name that exists is taken as it is."""
    text = os.fspath(given)
    readings: list[tuple[str, int | None]] = [(text, None)]
    if match := re.fullmatch(r"(.+)@([0-9]{1,9})", text, re.DOTALL):
        readings.append((match[1], int(match[2])))
    for name, attempt in readings:
        for path in name, os.path.expanduser(name):  # noqa: PTH111 (Path's raises for `~odd`)
            if os.path.lexists(path):
                return _run_dir(Path(path)), attempt
    raise OpwatchError(f"{text} is not a run folder: there is no such folder")


def _run_dir(path: Path) -> Path:
    if path.is_file() and path.match(EVENT_FILES):
        return path.parent
    if not path.is_dir():
        reason = "it is a file" if path.exists() else "there is no such folder"
        raise OpwatchError(f"{path} is not a run folder: {reason}")
    if not any(path.glob(EVENT_FILES)) and not (path / LEDGER).exists():
        below = max(path.glob(f"*/{EVENT_FILES}"), key=os.path.getmtime, default=None)
        hint = f"; the latest run in it is {below.parent}" if below else ""
        raise OpwatchError(f"{path} is not a run folder: it has no {EVENT_FILES}{hint}")
    return path
