"""Prints the result of a query as a table, CSV or JSON."""

from __future__ import annotations

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, TextIO

from duckdb import DuckDBPyConnection

from opwatch.analysis.wording import aligned, counted, one_line
from opwatch.encoding import plain
from opwatch.text import printable

TABLE_ROWS, CELL_WIDTH = 1000, 100
# What a spreadsheet would run. A plain number with a sign is no formula.
_FORMULA = re.compile(r"(?![+-][0-9]+(\.[0-9]+)?\Z)([\t\r]|\s*[=+\-@])")


def write_table(result: DuckDBPyConnection, out: TextIO) -> None:
    names, rows = _names(result), list(islice(_rows(result), TABLE_ROWS + 1))
    cells = [[one_line(_text(value), CELL_WIDTH) for value in row] for row in rows[:TABLE_ROWS]]
    numeric = [i for i in range(len(names)) if any(type(row[i]) in (int, float) for row in rows)]
    head = [one_line(name, CELL_WIDTH) for name in names]
    lines = aligned([head, ["-" * len(name) for name in head], *cells], numeric)
    count = counted(len(cells), "row")
    more = f"the first {count}; --csv and --json give all" if rows[TABLE_ROWS:] else count
    print(*lines, f"({more})", sep="\n", file=out)


def write_csv(result: DuckDBPyConnection, out: TextIO) -> None:
    terminal = out.isatty()

    def cell(value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            value = _json(value)
        elif isinstance(value, str) and _FORMULA.match(value):
            value = f"'{value}"
        return printable(value) if terminal and isinstance(value, str) else value

    writer = csv.writer(out)
    writer.writerow(map(cell, _names(result)))
    writer.writerows(map(cell, row) for row in _rows(result))


def write_json(result: DuckDBPyConnection, out: TextIO) -> None:
    """One array of objects, strict as the events are."""
    names, opening = _names(result), "["
    for row in _rows(result):
        out.write(f"{opening}\n{json.dumps(plain(dict(zip(names, row, strict=True))))}")
        opening = ","
    out.write("[]\n" if opening == "[" else "\n]\n")


def _names(result: DuckDBPyConnection) -> list[str]:
    """Made unique, or a join's second `step` would hide the first in JSON."""
    seen: Counter[str] = Counter()
    names = []
    for name, *_ in result.description:
        names.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return names


def _rows(result: DuckDBPyConnection) -> Iterator[Sequence[Any]]:
    parsed = [str(column[1]) == "JSON" for column in result.description]
    while rows := result.fetchmany(256):
        for row in rows:
            yield [_value(*each) for each in zip(row, parsed, strict=True)]


def _value(value: Any, is_json: bool) -> Any:
    if is_json and value is not None:
        return json.loads(value)
    return float(value) if isinstance(value, Decimal) else value


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return _json(value[:CELL_WIDTH] if isinstance(value, list) else value)
    return "NULL" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _json(value: Any) -> str:
    return json.dumps(plain(value), ensure_ascii=False)
