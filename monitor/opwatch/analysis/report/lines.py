"""Thins lines, keeping the highest and lowest point of each stretch of steps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opwatch.analysis.database import Database, Row

NEAR = 200  # steps that are all drawn, around a failure and before the end


class Lines:
    """The table `name` holds the points that were kept, so a grown run is read only at its end.

    Stretches are cut at the multiples of a power of two. They only ever merge, and thinning the
    kept points gives the same as thinning all.
    """

    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name
        self._points, self._shift = "", 0
        self._failures: Sequence[int] = ()

    def draw(
        self,
        points: str,
        stretches: int,
        failures: Sequence[int] = (),
        changed_from: float = -math.inf,
    ) -> list[Row]:
        """`points` has `name`, `step` and `value`. One that is not finite becomes null, a gap."""
        source = f"SELECT name, step, if(isfinite(value), value, NULL) AS value FROM ({points})"
        stale = min([changed_from, *(at - NEAR for at in failures if at not in self._failures)])
        if points == self._points and stale == math.inf:
            source = f"FROM {self._name}"
        elif points == self._points and stale > -math.inf:
            cut = int(stale) >> self._shift << self._shift
            source = f"FROM {self._name} WHERE step < {cut} UNION ALL {source} WHERE step >= {cut}"
        # A line's first point is kept like its last, so that the span stays known.
        ((low, high),) = self._database.column(f"SELECT [min(step), max(step)] FROM ({source})")
        if low is None:
            self._points = ""
            return []
        shift = ((high - low) // stretches).bit_length()
        near = [f"step = {low}", *(f"abs(step - {at}) <= {NEAR}" for at in (high, *failures))]
        self._database.execute(
            f"""CREATE OR REPLACE TABLE {self._name} AS
            WITH points AS NOT MATERIALIZED (SELECT *, {" OR ".join(near)} AS alone FROM ({source}))
            FROM (
                SELECT name, step, value FROM points WHERE alone
                UNION SELECT name, unnest([
                    arg_min(step, value), arg_max(step, value), min(step) FILTER (value IS NULL)
                ]), unnest([min(value), max(value), NULL])
                FROM points WHERE NOT alone GROUP BY name, step >> {shift}
            ) WHERE step NOT NULL"""
        )
        self._points, self._shift, self._failures = points, shift, failures
        return self._database.rows(
            f"""SELECT name, list(step ORDER BY step) AS x, list(value ORDER BY step) AS y
            FROM {self._name} GROUP BY name ORDER BY name"""
        )
