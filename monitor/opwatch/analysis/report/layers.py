"""The page's heat map and histograms. A cell keeps the extremes of its steps, ranks and calls."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from opwatch.analysis import columns
from opwatch.analysis.database import Database, Row
from opwatch.analysis.report.cells import Cells, stretches

CELLS, HISTOGRAMS = 60_000, 12_000
MOST_TENSORS, MOST_COLUMNS, MOST_HISTOGRAMS_EACH = 3000, 400, 50
NEAR = 24  # recorded steps that stand alone, before a failure and before the end


def _finite(value: str) -> str:
    return f"if(isfinite({value}), {value}, NULL)"


_SIZE = "greatest(abs(min), abs(max))"
_RANGED = {"largest magnitude": _SIZE, **{name: name for name in columns.FLOATS}}
_PLANES = {
    f"{end} {name}": _finite(value) for name, value in _RANGED.items() for end in ("high", "low")
} | {f"high {name}": f"{name} / greatest(numel, 1)" for name in columns.COUNTS}
_LONGEST_RECORD = 6 + 277  # a bin for each of float32's exponents
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Layers:
    """Of the rows of `every_stats` that meet `where`. `name` begins the names of its tables."""

    def __init__(self, database: Database, name: str, where: str) -> None:
        self._database = database
        self._records = f"""FROM every_stats
            WHERE ({where}) AND step NOT NULL AND name NOT NULL AND training NOT NULL"""
        self._steps = np.empty(0, np.int64)
        self._names: set[tuple[str, bool]] = set()
        self._stale_from = -math.inf
        values = ", ".join(f'{value} AS "{plane}"' for plane, value in _PLANES.items())
        self._values = Cells(
            database,
            f"{name}_values",
            f"SELECT name, training, step, kind, position, {values} {self._records}",
            {"kind": "any_value(kind)", "position": "min(position)"}
            | {p: f'{"max" if p.startswith("high") else "min"}("{p}")' for p in _PLANES},
        )
        # Each stretch of steps is shown by its record of the largest magnitude.
        self._histograms = Cells(
            database,
            f"{name}_histograms",
            f"""SELECT name, training, step,
                [step, rank, histogram_start, num_zero, num_nan, num_inf] || histogram AS record,
                if(num_nan > 0 OR num_inf > 0, 'inf'::DOUBLE, coalesce({_finite(_SIZE)}, 0)) AS size
            {self._records} AND histogram_start NOT NULL AND histogram NOT NULL""",
            {"record": "arg_max(record, size)", "size": "max(size)"},
        )

    def forget(self, from_step: float) -> None:
        """Records from this step on have changed."""
        self._stale_from = min(self._stale_from, from_step)
        for cells in self._values, self._histograms:
            cells.forget(from_step)

    def draw(self, failures: Sequence[int], detail: float) -> tuple[Row, bytes] | None:
        """The axes and histograms, and a plane of cells for each statistic.

        `detail` scales every budget.
        """
        self._database.progress.stage("drawing the layers")
        self._read_axes()
        if not len(self._steps):
            return None
        count = min(len(self._names), max(int(MOST_TENSORS * detail), 1))
        for cells, budget, most in (
            (self._values, CELLS, MOST_COLUMNS),
            (self._histograms, HISTOGRAMS, MOST_HISTOGRAMS_EACH),
        ):
            most = max(min(most, int(budget * detail) // count), 2)
            cells.update(self._steps, stretches(self._steps, most, min(NEAR, most), failures))
        tensors = self._choose_tensors(count)
        axes: Row = {"tensors": tensors, "spans": self._values.spans.tolist(), "planes": [*_PLANES]}
        axes |= {"total": len(self._names), "histograms": self._draw_histograms()}
        return axes, self._draw_planes(len(tensors))

    def _read_axes(self) -> None:
        if self._stale_from == -math.inf:
            self._names, new = set(), self._records
        elif self._stale_from < math.inf:
            new = f"{self._records} AND step >= {self._stale_from}"
        else:
            return
        ((names, steps),) = self._database.connection.execute(
            f"SELECT list(DISTINCT (name, training)), list(DISTINCT step) {new}"
        ).fetchall()
        self._names.update(names or ())
        steps = np.sort(np.array(steps or (), np.int64))
        self._steps = np.concatenate([self._steps[self._steps < self._stale_from], steps])
        self._stale_from = math.inf

    def _choose_tensors(self, most: int) -> list[Row]:
        """In execution order. Of too many, those are kept that went non-finite or spiked most."""
        size = '"high largest magnitude"'
        self._database.execute(
            f"""CREATE OR REPLACE TABLE tensors AS
            SELECT *, row_number() OVER (ORDER BY NOT training, position, name) - 1 AS y FROM (
                SELECT name, training, any_value(kind) AS kind, min(position) AS position
                FROM {self._values.name} GROUP BY name, training
                ORDER BY max("high num_nan" + "high num_inf") > 0 DESC,
                    max({size}) / (avg({size}) + 1e-300) DESC, name
                LIMIT {most}
            )"""
        )
        return self._database.rows(
            """SELECT if(training, name, name || ' (evaluation)') AS label, kind
            FROM tensors ORDER BY y"""
        )

    def _draw_planes(self, tensors: int) -> bytes:
        planes = ", ".join(f'"{plane}"' for plane in _PLANES)
        cells = self._database.connection.execute(
            f"SELECT y, x, {planes} FROM {self._values.name} JOIN tensors USING (name, training)"
        ).fetchnumpy()
        grid = np.full((len(_PLANES), tensors, len(self._values.spans)), np.nan, np.float32)
        for plane, name in zip(grid, _PLANES, strict=True):
            values = np.ma.filled(cells[name], np.nan)
            plane[cells["y"], cells["x"]] = np.clip(values, -_FLOAT32_MAX / 2, _FLOAT32_MAX / 2)
        return _packed(grid)

    def _draw_histograms(self) -> Row | None:
        """A tensor's records stay JSON text, which the page parses once that tensor is chosen."""
        rows = self._database.connection.execute(
            f"""SELECT y, '[' || string_agg(to_json([x] || record[:{_LONGEST_RECORD}]), ',') || ']'
            FROM {self._histograms.name} JOIN tensors USING (name, training) GROUP BY y"""
        ).fetchall()
        return {"tensors": dict(rows), "spans": self._histograms.spans.tolist()} if rows else None


def _packed(grid: NDArray[np.float32]) -> bytes:
    """The top 20 bits of each number, three digits' worth, with like bytes together for zlib."""
    rounded = (grid.view(np.uint32).ravel() + np.uint32(0x800)) & np.uint32(0xFFFFF000)
    return b"".join((rounded >> shift).astype(np.uint8).tobytes() for shift in (24, 16, 8))
