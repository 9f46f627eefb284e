"""The page's lines, marks and bars."""

from __future__ import annotations

from opwatch.analysis.database import Database, Row
from opwatch.analysis.report.lines import Lines
from opwatch.analysis.report.verdict import ALERTS, HARMFUL

STRETCHES = 10_000  # in all the lines of a chart
MOST_RANKS = 8  # with a line each
MOST_MARKS, MOST_FAILURES = 500, 5
_FAILURES = ("finding", "error", "non-finite loss")


class Timeline:
    """Of the steps and events that meet `where`. `name` begins the names of its tables."""

    def __init__(self, database: Database, name: str, where: str) -> None:
        self._database, self._where = database, where
        self._steps = f"FROM every_steps WHERE ({where})"
        self._lines = {each: Lines(database, f"{name}_{each}") for each in ("loss", "duration_s")}

    def draw(self, ranks: int, changed_from: float) -> Row:
        marks = self._marks()
        failures = sorted({row["step"] for name in _FAILURES for row in marks.get(name, ())})
        found: Row = {"marks": marks, "failures": failures[:MOST_FAILURES]}
        for column, lines in self._lines.items():
            known, count = f"{self._steps} AND {column} NOT NULL", 2
            if ranks <= MOST_RANKS:
                points, count = f"SELECT rank AS name, step, {column} AS value {known}", ranks
            else:
                points = f"""SELECT unnest(['highest rank', 'lowest rank']) AS name, step,
                    unnest([max({column}), min({column})]) AS value {known} GROUP BY step"""
            found[column] = lines.draw(points, STRETCHES // count, found["failures"], changed_from)
        return found

    def _marks(self) -> dict[str, list[Row]]:
        """Marks that would lie on top of each other are one, with the first one's words."""
        odd = f"FROM notable WHERE event = 'step' AND plugin IS NULL AND ({self._where})"
        rows = self._database.rows(
            f"""WITH marks AS MATERIALIZED (
                SELECT 'finding' AS name, step, split_part(message, chr(10), 1) AS message
                    FROM findings WHERE ({self._where}) AND {HARMFUL}
                UNION ALL SELECT if(level = 'warning', 'warning', 'error'), step, message
                    FROM {ALERTS} WHERE {self._where}
                UNION ALL SELECT 'non-finite loss', step, 'on rank ' || rank
                    {odd} AND NOT isfinite(loss)
                UNION ALL SELECT DISTINCT 'skipped', step, 'skipped' {odd} AND skipped
            ), spans AS (
                SELECT name, min(step) AS low, max(step) - low + 1 AS width FROM marks GROUP BY name
            )
            SELECT name, min(step) AS step, left(arg_min(message, step), 160) AS text,
                count(*) AS count
            FROM marks JOIN spans USING (name) WHERE marks.step NOT NULL
            GROUP BY name, (marks.step - low) * {MOST_MARKS} // width ORDER BY 1, 2"""
        )
        marks: dict[str, list[Row]] = {}
        for row in rows:
            marks.setdefault(row.pop("name"), []).append(row)
        return marks


def replaced_losses(database: Database, where: str) -> list[Row]:
    """For each attempt, the mean loss of the steps that do not meet `where`."""
    points = f"""SELECT attempt AS name, step, avg(loss) AS value
        FROM every_steps WHERE NOT ({where}) AND loss NOT NULL GROUP BY attempt, step"""
    return Lines(database, "replaced").draw(points, STRETCHES // 10)


def balance(database: Database, where: str) -> Row | None:
    database.execute(
        f"CREATE OR REPLACE TABLE loads AS FROM every_balance WHERE training AND ({where})"
    )
    ranks = database.rows(
        """SELECT rank, sum(cost_before) / count(DISTINCT step) AS before,
            sum(cost_after) / count(DISTINCT step) AS after
        FROM loads GROUP BY rank ORDER BY rank"""
    )
    if not ranks:
        return None
    busiest = """SELECT unnest(['before', 'after']) AS name, step,
            unnest([max(before) / avg(before), max(after) / avg(after)]) AS value
        FROM (
            SELECT step, sum(cost_before) AS before, sum(cost_after) AS after
            FROM loads WHERE step NOT NULL GROUP BY step, rank
        ) GROUP BY step"""
    lines = Lines(database, "busiest").draw(busiest, STRETCHES // 10)
    return {"ranks": ranks, "busiest": lines[::-1]}
