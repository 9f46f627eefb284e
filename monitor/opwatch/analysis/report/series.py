"""The page's lines and bars. A thinned line keeps the highest and lowest point of each stretch."""

from __future__ import annotations

from opwatch.analysis.database import Database, Row
from opwatch.analysis.report.verdict import ALERTS, HARMFUL

STRETCHES = 1000
MOST_RANKS = 8  # with a line each
MOST_MARKS = 500


def timeline(database: Database, ranks: int) -> Row | None:
    lines = {}
    for column in "loss", "duration_s":
        finite = f"FROM steps WHERE isfinite({column})"
        if ranks <= MOST_RANKS:
            points = f"SELECT 'rank ' || rank AS name, step, {column} AS value {finite}"
        else:
            points = f"""SELECT unnest(['highest rank', 'lowest rank']) AS name, step,
                unnest([max({column}), min({column})]) AS value {finite} GROUP BY step"""
        lines[column] = _thinned(database, points)
    marks = {
        "finding": f"""SELECT step, split_part(message, chr(10), 1) AS message
            FROM findings WHERE {HARMFUL}""",
        "error": f"SELECT step, message FROM {ALERTS} WHERE level <> 'warning'",
        "warning": f"SELECT step, message FROM {ALERTS} WHERE level = 'warning'",
        "non-finite loss": """SELECT step, 'on rank ' || rank AS message
            FROM steps WHERE NOT isfinite(loss)""",
        "skipped": "SELECT DISTINCT step, 'skipped' AS message FROM steps WHERE skipped",
    }
    if not any(lines.values()):
        return None
    found = {name: _marks(database, select) for name, select in marks.items()}
    return lines | {"marks": {name: rows for name, rows in found.items() if rows}}


def balance(database: Database) -> Row | None:
    database.execute("CREATE TABLE loads AS FROM balance WHERE training")
    ranks = database.rows(
        """SELECT rank, sum(cost_before) / count(DISTINCT step) AS before,
            sum(cost_after) / count(DISTINCT step) AS after
        FROM loads GROUP BY rank ORDER BY rank"""
    )
    busiest = """SELECT unnest(['before', 'after']) AS name, step,
            unnest([max(before) / avg(before), max(after) / avg(after)]) AS value
        FROM (
            SELECT step, sum(cost_before) AS before, sum(cost_after) AS after
            FROM loads GROUP BY step, rank
        ) GROUP BY step"""
    lines = _thinned(database, f"FROM ({busiest}) WHERE isfinite(value)")
    return {"ranks": ranks, "busiest": lines[::-1]} if ranks else None


def _in_stretches(select: str, count: int) -> str:
    return f"""WITH points AS ({select}),
        span AS (SELECT min(step) AS low, max(step) - min(step) + 1 AS width FROM points)
        SELECT points.*, (step - low) * {count} // width AS stretch FROM points, span"""


def _thinned(database: Database, points: str) -> list[Row]:
    return database.rows(
        f"""SELECT name, list(step ORDER BY step) AS x, list(value ORDER BY step) AS y FROM (
            SELECT DISTINCT name, unnest([arg_min(step, value), arg_max(step, value)]) AS step,
                unnest([min(value), max(value)]) AS value
            FROM ({_in_stretches(points, STRETCHES)}) GROUP BY name, stretch
        ) GROUP BY name ORDER BY name"""
    )


def _marks(database: Database, select: str) -> list[Row]:
    return database.rows(
        f"""SELECT min(step) AS step, left(arg_min(message, step), 160) AS text, count(*) AS count
        FROM ({_in_stretches(select, MOST_MARKS)}) WHERE stretch IS NOT NULL
        GROUP BY stretch ORDER BY 1"""
    )
