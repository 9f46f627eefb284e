"""Parses event files once, a block at a time, into Parquet files in the scratch folder."""

from __future__ import annotations

import codecs
import json
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from opwatch.analysis import columns, sql
from opwatch.analysis.database import THREADS, Database
from opwatch.analysis.parts import refuse_newer
from opwatch.errors import OpwatchError
from opwatch.events.writer import SCHEMA_VERSION

BLOCK_BYTES = 32 << 20
LINES_NAMED = 5  # of the damaged ones in each file
# Statistics are most of a log, so they keep only their columns. The rest keeps its JSON too.
LOG = columns.HEAD | columns.STEP | {"data": "JSON"}
STATS = columns.HEAD | columns.STATS


class _Block(NamedTuple):
    path: Path
    start: int
    stop: int
    stats_file: Path


class _Read(NamedTuple):
    lines: int
    damaged: list[int]
    log: pa.Table
    has_stats: bool


@dataclass
class Damage:
    file: str
    count: int
    first_lines: list[int]


class Parsed(NamedTuple):
    """Queries for the statistics and for all other events, and what was neither."""

    stats: str
    log: str
    damage: list[Damage]


def parse(database: Database, paths: list[Path], folder: Path, unneeded: Collection[str]) -> Parsed:
    folder.mkdir()
    wanted = {name: kind for name, kind in (STATS | columns.STEP).items() if name not in unneeded}
    spans = [(path, *span) for path in paths for span in pairwise(_bounds(path))]
    blocks = [_Block(*span, folder / f"{index}.parquet") for index, span in enumerate(spans)]
    damage = {path: Damage(path.name, 0, []) for path in paths}
    lines_before = dict.fromkeys(paths, 0)
    log_file, log, stats_files = folder / "log.parquet", None, []
    with ExitStack() as undo:
        pool = ThreadPoolExecutor(THREADS)
        undo.callback(pool.shutdown, cancel_futures=True)
        results = pool.map(partial(_read_block, database, wanted), blocks)
        for block in database.progress.over("reading events", blocks):
            read, found = next(results), damage[block.path]
            found.count += len(read.damaged)
            named = read.damaged[: LINES_NAMED - len(found.first_lines)]
            found.first_lines += [lines_before[block.path] + index + 1 for index in named]
            lines_before[block.path] += read.lines
            log = log or undo.enter_context(pq.ParquetWriter(log_file, read.log.schema))
            log.write_table(read.log)
            stats_files += [block.stats_file] * read.has_stats
    stats = [f"FROM {sql.read_parquet(stats_files)}"] if stats_files else []
    others = f"SELECT * REPLACE (data::JSON AS data) FROM {sql.read_parquet([log_file])}"
    return Parsed(
        sql.union([sql.no_rows(STATS), *stats]),
        sql.union([sql.no_rows(LOG), *([others] if log else [])]),
        [found for found in damage.values() if found.count],
    )


def _bounds(path: Path) -> Iterator[int]:
    """Offsets of line starts. A file that is still growing ends where it ends now."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            offset = 3 * (file.read(3) == codecs.BOM_UTF8)
            while offset < size:
                yield offset
                file.seek(offset + BLOCK_BYTES)
                file.readline()
                offset = file.tell()
            yield size
    except OSError as error:
        raise OpwatchError(f"cannot read {path}: {error.strerror}") from None


def _lines(block: _Block) -> pa.Array:
    """Without a copy, and without an empty last line: one bad line slows its neighbours down."""
    with pa.OSFile(str(block.path)) as file:
        file.seek(block.start)
        data = file.read_buffer(block.stop - block.start)
    feeds = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n"))
    offsets = np.r_[0, feeds + 1, data.size]
    buffers = [None, pa.py_buffer(offsets), data]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _read_block(database: Database, wanted: Mapping[str, str], block: _Block) -> _Read:
    lines = _lines(block)
    with database.connection.cursor() as cursor:
        cursor.register("block", pa.table({"line": lines}))
        parsed = cursor.sql(
            f"""SELECT *, event NOT NULL AND rank NOT NULL AND attempt NOT NULL AS sound,
                sound AND event = 'tensor_stats' AND name NOT NULL AS is_stats
            FROM (
                SELECT unnest(try(json_transform(decode(line), '{json.dumps(wanted)}'))) FROM block
            )"""
        )
        table = pa.table(parsed)
    refuse_newer(block.path, pc.max(table["schema_version"]).as_py() or 0, SCHEMA_VERSION)
    sound, is_stats = (table[name].to_numpy() for name in ("sound", "is_stats"))
    if has_stats := bool(is_stats.any()):
        stats = table.select([name for name in STATS if name in wanted]).filter(is_stats)
        repeated = ["event", "level", "plugin", "run_id", "name", "kind", "dtype"]
        pq.write_table(stats, block.stats_file, use_dictionary=repeated, write_statistics=["step"])
    others = np.flatnonzero(sound & ~is_stats)
    log = table.select([name for name in LOG if name in wanted]).take(others)
    log = log.append_column("data", lines.take(others).cast(pa.large_string()))
    damaged = [index for index in np.flatnonzero(~sound).tolist() if lines[index].as_py().strip()]
    return _Read(len(lines), damaged, log, has_stats)
