"""Pairs the rows of two runs' dumps by their keys, then compares them a few files at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from opwatch.analysis import columns, sql
from opwatch.analysis.database import Row
from opwatch.analysis.diff import values
from opwatch.analysis.diff.result import Outcome, Tolerance, stage
from opwatch.analysis.folder import Folder
from opwatch.analysis.parts import Part
from opwatch.analysis.wording import counted, some

VALUES_AT_ONCE = 8_000_000
Pile = tuple[Path, ...]  # files that are read as one

_SAMPLE_KEYS = ("attempt", "step", "rank", "training", "batch", "row", "call", "id")
_PARAM_KEYS = ("attempt", "step", "rank", "name", "shape", "start")
_NOT_FIELDS = {"schema_version", "loss_scale", *columns.WHERE, *columns.SAMPLE}
_PLACES = "a.pile AS pile_a, a.line AS line_a, b.pile AS pile_b, b.line AS line_b"
_PLACE_NAMES = ["pile_a", "line_a", "pile_b", "line_b"]


def fields(a: Folder, b: Folder, tolerance: Tolerance) -> Outcome:
    outcome = Outcome("fields")
    for key_a, key_b in _plugin_pairs(a, b):
        parts = [[p for p in f.fields if p.plugin == key] for f, key in ((a, key_a), (b, key_b))]
        piles = _piled(parts[0]), _piled(parts[1])
        _pair_samples(a, b, *piles, outcome)
        selectors = a.start.get("config", {}).get("plugins", {}).get(key_a, {}).get("fields", {})
        for pairs, *tables in _paired_tables(a, piles, "comparing fields"):
            shared = [n for n in tables[0].column_names if n in tables[1].column_names]
            for place, name in enumerate(n for n in shared if n not in _NOT_FIELDS):
                selector = selectors.get(name) or selectors.get(name.partition(".")[0], "")
                kind = selector.partition(":")[0] or None
                _compare_field(name, kind, place, pairs, tables, tolerance, outcome)
        names_a, names_b = ({n for p in side for n in p.schema.names} for side in parts)
        if alone := sorted((names_a ^ names_b) - _NOT_FIELDS):
            outcome.notes.append(f"fields that only one run has: {some(alone, 5)}")
    return outcome


def params(a: Folder, b: Folder, tolerance: Tolerance) -> Outcome:
    outcome = Outcome("params")
    if not (a.params and b.params):
        return outcome
    piles = _piled(a.params), _piled(b.params)
    for folder, own in zip((a, b), piles, strict=True):
        _index(folder, own, _PARAM_KEYS)
    a.database.execute(
        f"""CREATE OR REPLACE TABLE pairs AS
        SELECT DISTINCT ON (step, name, start) {_PLACES}, step, true AS training, name, start,
            a.shape AS shape_a, b.shape AS shape_b
        FROM a.keys AS a JOIN b.keys AS b USING (step, name, start)"""
    )
    for pairs, *tables in _paired_tables(a, piles, "comparing parameters"):
        for at, pair in enumerate(pairs.to_pylist()):
            x, y = (table["values"][at : at + 1].combine_chunks() for table in tables)
            rows = values.compare(x, y, tolerance)
            outcome.compared += 1
            if (reshaped := pair["shape_a"] != pair["shape_b"]) or rows.differs[0]:
                name, step = f"param:{pair['name']}", pair["step"]
                if reshaped:
                    found = _shapes(pair["shape_a"], pair["shape_b"])
                else:
                    found = _detail(x, y, rows, 0)
                    found["index"] += pair["start"]
                outcome.count(name, 1, step, found["size"], step)
                where = {"step": step, "training": True, "name": name, "kind": "param"}
                outcome.offer(where | found, pair["pile_a"], pair["line_a"])
    return outcome


def _compare_field(
    name: str,
    kind: str | None,
    place: int,
    pairs: pa.Table,
    tables: Sequence[pa.Table],
    tolerance: Tolerance,
    outcome: Outcome,
) -> None:
    seen = np.flatnonzero(np.logical_and(*(t[name].is_valid().to_numpy() for t in tables)))
    x, y = (table[name].take(seen).combine_chunks() for table in tables)
    scale_a, scale_b = (
        table["loss_scale"].take(seen).fill_null(1).to_numpy()
        if kind == "grad" and "loss_scale" in table.column_names
        else 1
        for table in tables
    )
    rows = values.compare(x, y, tolerance, (scale_a, scale_b))
    outcome.compared += len(seen)
    if len(differing := np.flatnonzero(rows.differs)):
        steps = pairs["step"].to_numpy()[seen]
        first, worst = differing[0], differing[rows.size[differing].argmax()]
        extent = int(steps[first]), float(rows.size[worst]), int(steps[worst])
        outcome.count(name, len(differing), *extent)
        pair = pairs.slice(seen[first], 1).drop_columns(_PLACE_NAMES).to_pylist()[0]
        detail = _detail(x[first : first + 1], y[first : first + 1], rows, first)
        order = stage(kind), -place if kind == "grad" else place
        outcome.offer({"name": name, "kind": kind} | pair | detail, pair["batch"], *order)


def _detail(x: pa.Array, y: pa.Array, rows: values.Rows, at: int) -> Row:
    if (index := int(rows.first[at])) < 0:
        return _shapes(values.shape(x), values.shape(y))
    sides = {"a": {"value": values.item(x, index)}, "b": {"value": values.item(y, index)}}
    return {"reason": "values", "size": float(rows.size[at]), "index": index} | sides


def _shapes(a: list[int], b: list[int]) -> Row:
    return {"reason": "shape", "size": float("inf"), "a": {"shape": a}, "b": {"shape": b}}


def _plugin_pairs(a: Folder, b: Folder) -> list[tuple[str, str]]:
    keys_a, keys_b = ({part.plugin for part in folder.fields} for folder in (a, b))
    pairs = [(key, key) for key in sorted(keys_a & keys_b)]
    renamed = keys_a - keys_b, keys_b - keys_a
    return [*pairs, *zip(*renamed, strict=True)] if [*map(len, renamed)] == [1, 1] else pairs


def _index(folder: Folder, piles: list[Pile], keys: Sequence[str]) -> None:
    """The table `keys`: each row that counts, with the pile and line that hold its values."""
    database, listed = folder.database, ", ".join(map(sql.identifier, keys))
    database.progress.stage("pairing dumped rows")

    tables = []
    for number, pile in enumerate(piles):
        table = _read(pile, keys)
        table = table.append_column("pile", pa.repeat(number, len(table)))
        tables.append(table.append_column("line", pa.array(np.arange(len(table)))))
    database.connection.register("dumped", pa.concat_tables(tables))
    rows = folder.latest("keys", f"SELECT {listed}, pile, line FROM dumped", "training" in keys)
    database.execute(f"CREATE OR REPLACE TABLE {folder.schema}.keys AS {rows}")
    database.connection.unregister("dumped")


def _pair_samples(
    a: Folder, b: Folder, in_a: list[Pile], in_b: list[Pile], outcome: Outcome
) -> None:
    """A sample that comes several times pairs up in the same step if it can, and else in turn."""
    database = a.database
    for folder, piles in (a, in_a), (b, in_b):
        _index(folder, piles, _SAMPLE_KEYS)
    selected = f"""{_PLACES}, a.step, a.training, a.call, a.id, a.rank, a.batch, a.row,
        b.step AS step_b, b.rank AS rank_b"""
    database.execute(
        f"CREATE OR REPLACE TABLE pairs AS SELECT {selected} FROM a.keys a, b.keys b WHERE false"
    )

    def join(keys: str, having: str) -> None:
        left = [
            f"""SELECT *, row_number() OVER (
                PARTITION BY {keys} ORDER BY step, batch, rank, row
            ) AS n
            FROM {side}.keys AS own
            ANTI JOIN pairs ON own.pile = pile_{side} AND own.line = line_{side} WHERE {having}"""
            for side in "ab"
        ]
        database.execute(
            f"""INSERT INTO pairs SELECT {selected}
            FROM ({left[0]}) AS a JOIN ({left[1]}) AS b USING ({keys}, n)"""
        )

    join("id, training, call, step", "id NOT NULL")
    join("id, training, call", "id NOT NULL")
    (without_ids,) = database.column(
        "SELECT (SELECT count(id) = 0 FROM a.keys) OR (SELECT count(id) = 0 FROM b.keys)"
    )
    if without_ids:
        outcome.notes.append("fields without sample ids pair up by row only; set sample_id")
        if a.world_size == b.world_size:
            join("step, rank, training, batch, row, call", "true")
    for side in "ab":
        (alone,) = database.column(
            f"SELECT (SELECT count(*) FROM {side}.keys) - (SELECT count(*) FROM pairs)"
        )
        if alone:
            outcome.notes.append(f"{counted(alone, 'dumped sample')} only in {side.upper()}")


def _paired_tables(
    a: Folder, piles: tuple[list[Pile], list[Pile]], doing: str
) -> Iterator[tuple[Any, Any, Any]]:
    """For each two piles: their pairs in order, and the rows of either side."""
    database = a.database
    # Sorted once, so that each two piles' pairs are a slice.
    every = database.connection.sql("FROM pairs ORDER BY pile_a, pile_b, step, training, line_a")
    pairs = pa.table(every)
    both = pairs["pile_a"].to_numpy() * len(piles[1]) + pairs["pile_b"].to_numpy()
    _, starts, counts = np.unique(both, return_index=True, return_counts=True)
    read = lru_cache(3)(_read)
    for start, count in database.progress.over(doing, [*zip(starts, counts, strict=True)]):
        own = pairs.slice(start, count)
        x, y = (
            read(listed[own[f"pile_{side}"][0].as_py()]).take(own[f"line_{side}"])
            for side, listed in zip("ab", piles, strict=True)
        )
        yield own, x, y


def _read(pile: Pile, names: Sequence[str] | None = None) -> pa.Table:
    tables = []
    for path in pile:
        with pq.ParquetFile(path) as file:
            tables.append(file.read(names))
    return pa.concat_tables(tables).combine_chunks()


def _piled(parts: list[Part]) -> list[Pile]:
    """In another order each file of A has samples in each file of B, so few files are quicker."""
    piles: list[list[Path]] = []
    schema, room = None, 0
    for part in parts:
        if part.values > room or part.schema != schema:
            piles.append([])
            schema, room = part.schema, VALUES_AT_ONCE
        piles[-1].append(part.path)
        room -= part.values
    return [tuple(pile) for pile in piles]
