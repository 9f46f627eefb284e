"""Sums records up by tensor and stretch of steps, and reads only the new ones when a run grows."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opwatch.analysis.database import Database

Steps = NDArray[np.int64]


def stretches(steps: Steps, most: int, near: int, failures: Sequence[int]) -> Steps:
    """The first and last of the sorted `steps` in each stretch, as two columns.

    The `near` steps before the end and before each failure stand alone. The rest is cut at the
    multiples of a power of two, so that the stretches of a growing run only ever merge.
    """

    def cuts(shift: int) -> NDArray[np.bool_]:
        return np.concatenate([[True], np.diff(steps >> shift) != 0])

    begins = cuts(bisect_left(range(62), True, key=lambda shift: cuts(shift).sum() <= most))
    for at in [len(steps), *np.searchsorted(steps, failures, "right").tolist()]:
        begins[max(at - near, 0) : at + near // 4 + 1] = True
    return np.stack([steps[begins], steps[np.roll(begins, -1)]], axis=1)


class Cells:
    """The table `name`, with a row for each `name`, `training` and stretch `x`.

    `merges` has an aggregate for each other column of `records`. It must give the same for records
    as for cells that hold them, as a maximum does.
    """

    def __init__(
        self, database: Database, name: str, records: str, merges: Mapping[str, str]
    ) -> None:
        self.name, self.spans = name, np.empty((0, 2), np.int64)
        self._database, self._records = database, records
        self._merges = ", ".join(f'{merge} AS "{column}"' for column, merge in merges.items())
        self._stale_from = math.inf
        database.execute(
            f"""CREATE OR REPLACE TABLE {name} AS
            SELECT * EXCLUDE (step), 0 AS x FROM ({records}) WHERE false"""
        )

    def forget(self, from_step: float) -> None:
        self._stale_from = min(self._stale_from, from_step)

    def update(self, steps: Steps, spans: Steps) -> None:
        def place(of: Steps) -> Steps:
            return np.searchsorted(spans[:, 0], of, "right") - 1

        first, last = self.spans.T
        kept = np.flatnonzero((last < self._stale_from) & (place(first) == place(last)))
        covered = np.searchsorted(first[kept], steps, "right") > np.searchsorted(last[kept], steps)
        fresh = steps[~covered]
        connection = self._database.connection
        moved = place(first[kept])
        whole = (spans[moved] == self.spans[kept]).all(axis=1)
        connection.register("kept", pa.table({"x": kept, "new_x": moved, "whole": whole}))
        connection.register("fresh", pa.table({"step": fresh, "new_x": place(fresh)}))
        needed = f"step >= {fresh[0]}" if len(fresh) else "false"
        self._database.execute(
            f"""CREATE OR REPLACE TABLE {self.name} AS
            SELECT old.* REPLACE (new_x AS x) FROM {self.name} AS old JOIN kept USING (x)
            WHERE whole
            UNION ALL BY NAME SELECT name, training, new_x AS x, {self._merges} FROM (
                FROM {self.name} JOIN kept USING (x) WHERE NOT whole
                UNION ALL BY NAME FROM ({self._records}) JOIN fresh USING (step) WHERE {needed}
            ) GROUP BY name, training, new_x"""
        )
        self.spans, self._stale_from = spans, math.inf
