"""The run's problems, each once however many ranks have logged it."""

from __future__ import annotations

import json
from collections import Counter

from opwatch.analysis import columns, sql
from opwatch.analysis.database import Database, Row

DIVERGENCE = "divergence"

# Ranks may word one problem differently, as with their own numbers, so the message is no part of
# what identifies it. A row's number means another sample on each rank.
_SAME = """attempt, step, plugin, level, kind, module, source, parameters, samples,
    if(named_by = 'row', rank, NULL)"""
#: The serial numbers in `notable` of problems that another rank has logged before.
REPEATS = f"""SELECT serial FROM (
    SELECT serial, attempt, step, plugin, level, rank, {sql.unpacked(columns.PROBLEM)}
    FROM notable WHERE event = 'problem'
) QUALIFY rank <> first(rank) OVER (PARTITION BY {_SAME} ORDER BY serial)"""


def summarize(database: Database, most: int) -> Row:
    """In order of time. Of more than `most`, each kind keeps its latest ones."""
    rows = database.rows(
        f"""FROM (
            SELECT *, count(*) FILTER (level <> 'info') OVER () AS total FROM (
                SELECT unnest(first(problem ORDER BY problem.rank)),
                    list(DISTINCT problem.rank ORDER BY problem.rank) AS ranks
                FROM (
                    SELECT *, problems AS problem,
                        row_number() OVER (PARTITION BY {_SAME}, rank ORDER BY timestamp) AS nth
                    FROM problems
                ) GROUP BY {_SAME}, nth
            )
            ORDER BY row_number() OVER (PARTITION BY kind, level ORDER BY attempt DESC, step DESC)
            LIMIT {most}
        ) ORDER BY attempt, step, timestamp, rank"""
    )
    count = rows[0]["total"] if rows else 0
    for row in rows:
        del row["total"]
        row["evidence"] = row["evidence"] and json.loads(row["evidence"])
    return {"problem_count": count, "problems": rows}


def gravest_first(problems: list[Row]) -> list[Row]:
    """Warnings before `info`. A divergence leads, and the kinds take turns after it."""
    turns: Counter[tuple[str, str]] = Counter()

    def place(problem: Row) -> tuple[bool, int, bool]:
        turns[key := (problem["level"], problem["kind"])] += 1
        return is_meant(problem), turns[key], problem["kind"] != DIVERGENCE

    return sorted(problems, key=place)


def is_meant(problem: Row) -> bool:
    return bool(problem["level"] == "info")
