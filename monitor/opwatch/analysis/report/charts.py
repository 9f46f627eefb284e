"""What the page's charts show: the run as it stands, and attempts whose steps were run again."""

from __future__ import annotations

from opwatch.analysis.database import Database, Row
from opwatch.analysis.folder import Folder
from opwatch.analysis.report import series
from opwatch.analysis.report.layers import Layers
from opwatch.analysis.report.series import Timeline
from opwatch.encoding import plain

MOST_EARLIER = 4
EARLIER_DETAIL = 0.25


class _View:
    """What the page shows of one attempt, or with None of the run as it stands."""

    def __init__(self, database: Database, name: str, attempt: int | None, where: str) -> None:
        self.attempt, self.where = attempt, where
        self._database = database
        self._timeline, self._layers = (
            Timeline(database, name, where),
            Layers(database, name, where),
        )
        self._drawn: Row = {}

    def update(self, folder: Folder, resumes: list[Row]) -> None:
        if self._drawn and self.attempt is not None:  # an earlier attempt is over
            return
        self._layers.forget(folder.changed_from)
        timeline = self._timeline.draw(len(folder.ranks), folder.changed_from)
        if self.attempt is None and resumes:
            replaced = series.replaced_losses(self._database, self.where)
            timeline |= {"resumes": resumes, "replaced": replaced}
        balance = plain(series.balance(self._database, self.where))
        self._drawn = {"attempt": self.attempt, "timeline": timeline, "balance": balance}

    def draw(self, detail: float) -> tuple[Row, bytes]:
        share = detail if self.attempt is None else detail * EARLIER_DETAIL
        failures = self._drawn["timeline"]["failures"][:1]
        axes, cells = self._layers.draw(failures, share) or (None, b"")
        return self._drawn | {"layers": axes}, cells


class Charts:
    """Call `update` after each refresh of the folder that found something."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._views: dict[int, _View] = {}

    def update(self, verdict: Row) -> None:
        database = self._folder.database
        database.progress.stage("drawing the steps")
        before, self._views = self._views, {}
        for index, (attempt, where) in enumerate(self._conditions(verdict).items()):
            view = before.get(index)
            if view is None or view.where != where:
                view = _View(database, f"view{index}", attempt, where)
            view.update(self._folder, verdict["resumes"])
            self._views[index] = view

    def draw(self, detail: float) -> tuple[list[Row], bytes]:
        """The views, each with the place of its heat map's cells in the bytes."""
        views, cells = [], b""
        for view in self._views.values():
            drawn, own = view.draw(detail)
            views.append(drawn | {"cells": [len(cells), len(cells) + len(own)]})
            cells += own
        return views, cells

    def _conditions(self, verdict: Row) -> dict[int | None, str]:
        """For the run as it stands (None), each attempt counts up to where a later one resumed."""
        *earlier, last = self._folder.run
        standing, resumed, cut_short = [f"attempt = {last.number}"], last.first_step, []
        for attempt in earlier[::-1]:
            standing.append(f"(attempt = {attempt.number} AND step < {resumed})")
            if attempt.last_step is not None and attempt.last_step >= resumed:
                cut_short.append(attempt.number)
            resumed = min(resumed, attempt.first_step)
        failed = (verdict["first_failure"] or {}).get("attempt", last.number)
        chosen = [*dict.fromkeys([failed] * (failed != last.number) + cut_short)][:MOST_EARLIER]
        return {None: " OR ".join(standing)} | {n: f"attempt = {n}" for n in sorted(chosen)}
