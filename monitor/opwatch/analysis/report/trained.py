"""The table of what is trained and what is frozen, from the event `trained_parameters`."""

from __future__ import annotations

import json
from collections.abc import Iterator

from opwatch.analysis.database import Database, Row
from opwatch.analysis.wording import aligned, counted, one_line

SHOWN, MOST_ROWS = 6, 200
_ROW = {"module": "TEXT", "state": "TEXT", "tensors": "BIGINT", "elements": "BIGINT"}
_STRUCTURE = json.dumps([_ROW | {"dtypes": ["TEXT"]}])


def summarize(database: Database) -> Row | None:
    """The latest table. Rows that are damaged are left out."""
    found = database.column(
        f"""SELECT json_transform(data->'modules', '{_STRUCTURE}') FROM notable
        WHERE event = 'trained_parameters' ORDER BY attempt DESC, timestamp DESC LIMIT 1"""
    )
    rows = [row for each in found for row in each or () if row and None not in row.values()]
    if not rows:
        return None
    return {
        "trained": sum(row["elements"] for row in rows if row["state"] == "trained"),
        "total": sum(row["elements"] for row in rows),
        "modules": rows[:MOST_ROWS],
    }


def title(table: Row) -> str:
    trained, total = table["trained"], table["total"]
    if trained == total:
        return f"All {total:,} parameters are trained"
    return f"{trained:,} of {total:,} parameters are trained"


def cells(row: Row) -> list[str]:
    dtypes = ", ".join(filter(None, row["dtypes"]))
    texts = row["module"], row["state"], f"{row['elements']:,}", f"{row['tensors']:,}", dtypes
    return [one_line(text, 80) for text in texts]


def lines(table: Row | None) -> Iterator[str]:
    if table is None:
        return
    rows = table["modules"]
    if table["trained"] == table["total"]:
        dtypes = sorted({dtype for row in rows for dtype in row["dtypes"] if dtype})
        yield one_line(f"{title(table)}, in {' and '.join(dtypes)}")
        return
    # The largest of each state take turns, so that small adapters show beside a large base.
    by_size = sorted(rows, key=lambda row: -row["elements"])
    turns = [
        sum(e["state"] == row["state"] for e in by_size[:at]) for at, row in enumerate(by_size)
    ]
    kept = [by_size[at] for at in sorted(range(len(rows)), key=turns.__getitem__)[:SHOWN]]
    others = len(rows) - len(kept)
    yield title(table) + (f" ({counted(others, 'smaller part')} in --json)" if others else "")
    shown = (cells(row) for row in rows if row in kept)
    yield from aligned([["", *each[:3], each[4]] for each in shown], right=(3,))
