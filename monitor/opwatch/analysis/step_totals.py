"""Counts over all of a run's steps, for which a growing run is read only at its end."""

from __future__ import annotations

import math

import numpy as np

from opwatch.analysis.database import Database, Row

_TYPES = {"step": "i8", "duration_s": "f8", "has_loss": "?", "skipped": "?"}


class StepTotals:
    """Holds these few columns of `view`, in the order of the steps."""

    def __init__(self, database: Database, view: str) -> None:
        self._database, self._view = database, view
        self._columns = {name: np.empty(0, kind) for name, kind in _TYPES.items()}
        self._stale_from = -math.inf

    def forget(self, from_step: float) -> None:
        self._stale_from = min(self._stale_from, from_step)

    def summary(self) -> Row:
        self._read()
        steps, durations = self._columns["step"], self._columns["duration_s"]
        timed, with_loss = durations[~np.isnan(durations)], steps[self._columns["has_loss"]]
        return {
            "count": int(np.count_nonzero(np.diff(steps))) + bool(len(steps)),
            "first": int(steps[0]) if len(steps) else None,
            "last": int(steps[-1]) if len(steps) else None,
            "median_duration_s": float(np.median(timed)) if len(timed) else None,
            "first_loss": self._mean_loss(int(with_loss[0])) if len(with_loss) else None,
            "last_loss": self._mean_loss(int(with_loss[-1])) if len(with_loss) else None,
        }

    def skipped(self) -> list[int]:
        self._read()
        return list(np.unique(self._columns["step"][self._columns["skipped"]]).tolist())

    def _mean_loss(self, step: int) -> float:
        return float(
            self._database.column(f"SELECT avg(loss) FROM {self._view} WHERE step = {step}")[0]
        )

    def _read(self) -> None:
        if self._stale_from == math.inf:
            return
        start = int(max(self._stale_from, 0))
        new = self._database.connection.execute(
            f"""SELECT step, coalesce(duration_s, 'nan') AS duration_s, loss NOT NULL AS has_loss,
                coalesce(skipped, false) AS skipped
            FROM {self._view} WHERE step >= {start} ORDER BY step"""
        ).fetchnumpy()
        kept = np.searchsorted(self._columns["step"], start)
        for name, old in self._columns.items():
            self._columns[name] = np.concatenate([old[:kept], new[name]])
        self._stale_from = math.inf
