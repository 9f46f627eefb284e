"""Follows a run in the terminal: its warnings as they come, above a status that stays current."""

from __future__ import annotations

import json
import math
import time
from contextlib import closing
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.text import Text

from opwatch.analysis.columns import HEAD
from opwatch.analysis.database import Row
from opwatch.analysis.event_files import Replaced
from opwatch.analysis.folder import Folder, NoEvents
from opwatch.analysis.live.follower import Follower
from opwatch.analysis.live.status import Status
from opwatch.analysis.report import problems, verdict
from opwatch.analysis.state import state_of
from opwatch.analysis.wording import counted, one_line
from opwatch.errors import OpwatchError
from opwatch.events import console

POLL_S = 1.0
PIPE_S = 10.0  # between two statuses where they cannot replace each other
MOST_ALERTS, MOST_LINES = 20, 20  # in one refresh, and of one alert
_STYLES = {"warning": "yellow", "error": "red", "critical": "red"}


class Update(NamedTuple):
    news: list[Text]
    status: list[str]
    is_over: bool = False


class Watcher:
    def __init__(self, path: str) -> None:
        self._follower = Follower(path, verdict.UNNEEDED)
        self._folder: Folder | None = None
        self._status: Status | None = None
        self._serial = -1  # of the last event that was looked at
        self._notices: set[str] = set()

    def refresh(self) -> Update:
        try:
            with self._follower.look() as (folder, grown):
                if folder is not self._folder:
                    self._folder, self._serial = folder, -1
                news = []
                if grown or self._status is None:
                    self._status = Status(folder)
                    news = self._alerts(folder) + self._new_notices(folder)
                state = state_of(folder)
                return Update(news, self._status.lines(state), self._status.is_over(state))
        except OpwatchError as error:
            # A folder that could be read once may be back soon, as after a deletion.
            if self._folder is None and not isinstance(error, NoEvents | Replaced):
                raise
            return Update([], [f"waiting: {one_line(error, 500)}"])

    def close(self) -> None:
        self._follower.close()

    def _alerts(self, folder: Folder) -> list[Text]:
        """Of too many, errors come first, and then the latest of each kind."""
        new = f"FROM notable WHERE serial > {self._serial}"
        rows = folder.database.rows(
            f"""FROM (
                SELECT *, count(*) OVER () AS total {new}
                AND (level IN ('warning', 'error', 'critical') OR event = 'problem'
                    OR (event = 'config_changed' AND rank = {folder.ranks[0]}))
                AND serial NOT IN ({problems.REPEATS})
                ORDER BY level NOT IN ('error', 'critical'), row_number() OVER (
                    PARTITION BY event, data->>'kind' ORDER BY timestamp DESC
                ) LIMIT {MOST_ALERTS}
            ) ORDER BY timestamp, serial"""
        )
        (self._serial,) = folder.database.column(
            f"SELECT coalesce(max(serial), {self._serial}) {new}"
        )
        texts = [_alert(row, folder) for row in rows]
        if rows and (left_out := rows[0]["total"] - len(rows)):
            texts.insert(0, Text(f"({counted(left_out, 'more warning')}; opwatch query has all)"))
        return texts

    def _new_notices(self, folder: Folder) -> list[Text]:
        new = [notice for notice in folder.notices() if notice not in self._notices]
        self._notices |= {*new}
        return [Text(f"note: {one_line(notice, 500)}") for notice in new]


def _alert(row: Row, folder: Folder) -> Text:
    """As on the job's own stderr."""
    fields = {key: value for key, value in json.loads(row["data"]).items() if key not in HEAD}
    fields |= {"message": row["message"]} if row["message"] else {}
    first, *rest = console.render(row, fields, folder.world_size > 1).split("\n")
    if row["attempt"] != folder.attempts[-1]:
        first = f"attempt {row['attempt']}: {first}"
    lines = [one_line(first, 500), *(f"  {one_line(line.strip(), 500)}" for line in rest)]
    return Text("\n".join(lines[:MOST_LINES]), _STYLES.get(row["level"], ""))


def watch(path: str) -> None:
    """Returns when the run has ended or is dead."""
    out = Console(soft_wrap=True)
    printed, printed_at = None, -math.inf
    with closing(Watcher(path)) as watcher:
        update = watcher.refresh()  # it may show its progress, which the live display would fight
        with Live(console=out, auto_refresh=False, transient=True) as live:
            while True:
                for text in update.news:
                    out.print(text)
                status = Text("\n".join(update.status))
                if update.is_over:
                    break
                if out.is_interactive:
                    live.update(status, refresh=True)
                elif status != printed and time.monotonic() - printed_at >= PIPE_S:
                    out.print(status)
                    printed, printed_at = status, time.monotonic()
                time.sleep(POLL_S)
                update = watcher.refresh()
        out.print(status)
