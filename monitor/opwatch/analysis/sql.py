"""Spells names, text and paths in SQL, so that they stay what they are."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def readable(folder: Path, link: Path) -> Path:
    """`folder`, or a link to it: DuckDB needs UTF-8, and takes a backslash for a separator."""
    name = str(folder).replace(os.sep, "")
    if name.isprintable() and "\\" not in name:
        return folder
    link.symlink_to(folder)
    return link


def read_parquet(paths: Iterable[Path]) -> str:
    """DuckDB would take brackets in a path for a glob, and a folder `a=b` for a column.

    It would also pass over rows by a column's minimum and maximum, which leave NaN out.
    """
    listed = ", ".join(literal(glob.escape(str(path))) for path in paths)
    return f"read_parquet([{listed}], hive_partitioning = false, can_have_nan = true)"


def no_rows(columns: Mapping[str, str]) -> str:
    typed = ", ".join(f"NULL::{kind} AS {identifier(name)}" for name, kind in columns.items())
    return f"SELECT {typed} WHERE false"


def unpacked(columns: Mapping[str, str]) -> str:
    """These fields of the JSON in `data`. One of another type becomes null."""
    return f"unnest(json_transform(data, {literal(json.dumps(columns))}))"


def union(selects: Iterable[str]) -> str:
    return " UNION ALL BY NAME ".join(f"({select})" for select in selects)
