"""The page's heat map and histograms. A cell keeps the extremes of its steps, ranks and calls."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwatch.analysis import columns
from opwatch.analysis.database import Database, Row

CELLS, HISTOGRAMS = 60_000, 12_000
MOST_TENSORS, MOST_COLUMNS, MOST_HISTOGRAMS_EACH = 3000, 400, 50

_LABEL = "if(training, name, name || ' (evaluation)')"
_SIZE = "greatest(abs(min), abs(max))"
_RANGED = {"largest magnitude": _SIZE, **{name: name for name in columns.FLOATS}}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def heat_map(database: Database, detail: float) -> tuple[Row, bytes] | None:
    """The axes, and a plane of cells for each statistic. `detail` scales every budget."""
    database.progress.stage("drawing the heat map")
    total = _choose_tensors(database, int(MOST_TENSORS * detail))
    tensors = database.rows("SELECT label, kind FROM tensors ORDER BY y")
    if not tensors:
        return None
    spans = _choose_columns(database, min(MOST_COLUMNS, int(CELLS * detail) // len(tensors)))
    planes = {
        f"{end} {name}": f"{function}({_finite(value)})"
        for name, value in _RANGED.items()
        for end, function in (("high", "max"), ("low", "min"))
    } | {f"high {name}": f"max({name} / greatest(numel, 1))" for name in columns.COUNTS}
    selected = ", ".join(f'{value} AS "{name}"' for name, value in planes.items())
    cells = database.connection.execute(
        f"SELECT y, x, {selected} FROM {_placed()} GROUP BY y, x"
    ).fetchnumpy()
    grid = np.full((len(planes), len(tensors), len(spans)), np.nan, np.float32)
    for plane, name in zip(grid, planes, strict=True):
        values = np.ma.filled(cells[name], np.nan)
        plane[cells["y"], cells["x"]] = np.clip(values, -_FLOAT32_MAX / 2, _FLOAT32_MAX / 2)
    axes = {"tensors": tensors, "spans": spans, "planes": list(planes), "total": total}
    return axes, _packed(grid)


def histograms(database: Database, tensors: int, detail: float) -> Row | None:
    """After `heat_map`. Each stretch of steps is shown by its record of the largest magnitude."""
    database.progress.stage("drawing the histograms")
    spans = _choose_columns(
        database, min(MOST_HISTOGRAMS_EACH, int(HISTOGRAMS * detail) // tensors)
    )
    rows = database.rows(
        f"""SELECT y, unnest(arg_max({{
            'step': step, 'rank': rank, 'start': histogram_start, 'counts': histogram,
            'zero': num_zero, 'nan': num_nan, 'inf': num_inf
        }}, if(num_nan + num_inf > 0, 'inf'::DOUBLE, coalesce({_finite(_SIZE)}, 0))))
        FROM {_placed()} WHERE histogram_start IS NOT NULL GROUP BY y, x ORDER BY y, x"""
    )
    by_tensor: dict[int, list[list[Any]]] = {}
    for row in rows:
        by_tensor.setdefault(row.pop("y"), []).append(list(row.values()))
    thinned = any(span["first"] != span["last"] for span in spans)
    return {"tensors": by_tensor, "thinned": thinned} if rows else None


def _finite(value: str) -> str:
    return f"if(isfinite({value}), {value}, NULL)"


def _placed() -> str:
    return "stats JOIN tensors USING (name, training) JOIN step_columns USING (step)"


def _choose_tensors(database: Database, most: int) -> int:
    """In execution order. Of too many, those are kept that went non-finite or spiked most."""
    size = _finite(_SIZE)
    database.execute(
        f"""CREATE OR REPLACE TABLE tensors AS
        SELECT *, row_number() OVER (ORDER BY NOT training, position, name) - 1 AS y FROM (
            SELECT name, training, {_LABEL} AS label, any_value(kind) AS kind,
                min(position) AS position, count(*) OVER () AS total
            FROM stats GROUP BY name, training
            ORDER BY max(num_nan + num_inf) > 0 DESC,
                max({size}) / (avg({size}) + 1e-300) DESC, name
            LIMIT {most}
        )"""
    )
    return int(database.column("SELECT coalesce(max(total), 0) FROM tensors")[0])


def _choose_columns(database: Database, most: int) -> list[Row]:
    """Deals the recorded steps to columns, and gives the first and last step of each."""
    database.execute(
        "CREATE TABLE IF NOT EXISTS recorded AS SELECT DISTINCT step FROM stats WHERE step NOT NULL"
    )
    database.execute(
        f"""CREATE OR REPLACE TABLE step_columns AS
        SELECT step, ntile({max(most, 1)}) OVER (ORDER BY step) - 1 AS x FROM recorded"""
    )
    return database.rows(
        "SELECT min(step) AS first, max(step) AS last FROM step_columns GROUP BY x ORDER BY x"
    )


def _packed(grid: NDArray[np.float32]) -> bytes:
    """The top 20 bits of each number, three digits' worth, with like bytes together for zlib."""
    rounded = (grid.view(np.uint32).ravel() + np.uint32(0x800)) & np.uint32(0xFFFFF000)
    return b"".join((rounded >> shift).astype(np.uint8).tobytes() for shift in (24, 16, 8))
