"""Parses event files once, a block at a time, into Parquet files in the scratch folder."""

from __future__ import annotations

import codecs
import json
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from opwatch.analysis import columns, sql
from opwatch.analysis.database import THREADS, Database
from opwatch.analysis.parts import refuse_newer
from opwatch.errors import OpwatchError
from opwatch.events.writer import SCHEMA_VERSION

BLOCK_BYTES = 16 << 20
LINES_NAMED = 5  # of the damaged ones in each file
IS_STATS = "(event = 'tensor_stats' AND name IS NOT NULL)"
# The bulky events get their columns now; the others keep their JSON, in `data`.
PARSED = columns.HEAD | columns.STEP | columns.STATS
_SOUND = "(event IS NOT NULL AND rank IS NOT NULL AND attempt IS NOT NULL)"


class _Block(NamedTuple):
    path: Path
    start: int
    stop: int
    parsed: Path


@dataclass
class Damage:
    file: str
    count: int
    first_lines: list[int]


def parse(
    database: Database, paths: list[Path], folder: Path, unneeded: Collection[str]
) -> tuple[str, list[Damage]]:
    """A query for the sound lines as they are now, and the lines that are not."""
    folder.mkdir()
    wanted = {name: kind for name, kind in PARSED.items() if name not in unneeded}
    spans = [(path, *span) for path in paths for span in pairwise(_bounds(path))]
    blocks = [_Block(*span, folder / f"{index}.parquet") for index, span in enumerate(spans)]
    damage = {path: Damage(path.name, 0, []) for path in paths}
    lines_before = dict.fromkeys(paths, 0)
    pool = ThreadPoolExecutor(THREADS)
    try:
        results = pool.map(partial(_parse_block, database, wanted), blocks)
        for block in database.progress.over("reading events", blocks):
            count, damaged = next(results)
            found = damage[block.path]
            found.count += len(damaged)
            named = damaged[: LINES_NAMED - len(found.first_lines)]
            found.first_lines += [lines_before[block.path] + index + 1 for index in named]
            lines_before[block.path] += count
    finally:
        pool.shutdown(cancel_futures=True)
    selects = [sql.no_rows(PARSED | {"data": "JSON"})]
    if blocks:
        selects.append(f"FROM {sql.read_parquet(b.parsed for b in blocks)} WHERE {_SOUND}")
    return sql.union(selects), [found for found in damage.values() if found.count]


def _bounds(path: Path) -> Iterator[int]:
    """Offsets of line starts. A file that is still growing ends where it ends now."""
    try:
        with path.open("rb") as file:
            size, offset = path.stat().st_size, 0
            while offset < size:
                yield offset
                file.seek(offset + BLOCK_BYTES)
                file.readline()
                offset = file.tell()
            yield size
    except OSError as error:
        raise OpwatchError(f"cannot read {path}: {error.strerror}") from None


def _parse_block(
    database: Database, wanted: Mapping[str, str], block: _Block
) -> tuple[int, list[int]]:
    """The number of lines, and the indices of the damaged ones."""
    with pa.OSFile(str(block.path)) as file:
        data = file.read_at(block.stop - block.start, block.start).removeprefix(codecs.BOM_UTF8)
    lines = pc.split_pattern(pa.array([data], pa.large_binary()), b"\n").values
    target = sql.literal(str(block.parsed))
    with database.connection.cursor() as cursor:
        cursor.register("block", pa.table({"line": lines}))
        cursor.execute(
            f"""COPY (
                SELECT * EXCLUDE (text), if({IS_STATS}, NULL, if(event IS NULL, NULL, text))::JSON
                    AS data
                FROM (
                    SELECT text, unnest(try(json_transform(text, '{json.dumps(wanted)}')))
                    FROM (SELECT try(decode(line)) AS text FROM block)
                )
            ) TO {target} (FORMAT parquet)"""
        )
        ((version, unsound),) = cursor.execute(
            f"""SELECT max(schema_version), list(file_row_number) FILTER (NOT {_SOUND})
            FROM {sql.read_parquet([block.parsed])}"""
        ).fetchall()
    refuse_newer(block.path, version or 0, SCHEMA_VERSION)
    damaged = [index for index in sorted(unsound or ()) if lines[index].as_py().strip()]
    return len(lines) - 1, damaged
