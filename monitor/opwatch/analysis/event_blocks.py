"""Parses a block of an event file, and tells the sound lines from the damaged ones."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field, ValidationError

from opwatch.analysis import columns
from opwatch.analysis.database import Database, Row
from opwatch.analysis.parts import refuse_newer
from opwatch.events.folder import MOST_ATTEMPTS
from opwatch.events.writer import SCHEMA_VERSION

LINES_NAMED = 5  # of the damaged ones in each file
MOST_RANKS, MOST_STEPS = 1 << 18, 10**12
# Statistics are most of a log, so they keep only their columns. The rest keeps its JSON too.
LOG = columns.HEAD | columns.STEP | {"data": "JSON", "serial": "BIGINT"}
STATS = columns.HEAD | columns.STATS

# Values beyond these come from no run, and would overflow a sum or exhaust the memory.
_SOUND = f"""event NOT NULL AND rank BETWEEN 0 AND {MOST_RANKS - 1}
    AND attempt BETWEEN 0 AND {MOST_ATTEMPTS - 1}
    AND coalesce(step, 0) BETWEEN -{MOST_STEPS} AND {MOST_STEPS}
    AND timestamp BETWEEN '1970-01-01' AND '3000-01-01'
    AND coalesce(schema_version, 1) BETWEEN 1 AND 1000"""
_SOUND_STEP = " AND ".join(
    [
        "step >= 0",
        *(f"coalesce({name}, 0) BETWEEN 0 AND 1e9" for name in ("duration_s", "data_wait_s")),
        # A value of the wrong type has become null.
        *(
            f"if({name} IS NULL, try(decode(line)->>'{name}') IS NULL, true)"
            for name in ("loss", "duration_s")
        ),
    ]
)
_STATS_BOUNDS = {
    **dict.fromkeys(("numel", *columns.COUNTS), f"0 AND {1 << 60}"),
    "histogram_start": "-149 AND 127",
}


class _Device(BaseModel):
    name: str


class _Config(BaseModel):
    plugins: dict[str, dict[str, Any]] = {}


class _Start(BaseModel, strict=True):
    """What the analysis takes from a `start` event."""

    world_size: int = Field(1, ge=1, le=MOST_RANKS)
    config: _Config = _Config()
    script: str | None = None
    working_dir: str | None = None
    versions: dict[str, str | None] = {}
    devices: list[_Device] = []


class Block(NamedTuple):
    path: Path
    start: int
    stop: int


class Parsed(NamedTuple):
    """Lines are numbered from 0 within the block."""

    lines: int
    damaged: list[int]
    tallies: list[Row]  # one for each attempt and rank
    starts: list[Row]
    stats: pa.Table
    steps: pa.Table  # those that were applied, and whose loss is finite
    others: pa.Table


def parse(database: Database, wanted: Mapping[str, str], block: Block) -> Parsed:
    lines = _lines(block)
    bounds = [f"coalesce({n}, 0) BETWEEN {to}" for n, to in _STATS_BOUNDS.items() if n in wanted]
    with database.connection.cursor() as cursor:
        cursor.register("block", pa.table({"line": lines}))
        parsed = cursor.sql(
            f"""SELECT * EXCLUDE (line),
                coalesce(event = 'tensor_stats' AND name NOT NULL, false) AS is_stats,
                coalesce(event = 'step' AND plugin IS NULL, false) AS is_step,
                coalesce(event = 'start' AND plugin IS NULL, false) AS is_start,
                is_step AND isfinite(loss) IS NOT false AND skipped IS NOT true AS is_routine,
                coalesce({_SOUND} AND CASE
                    WHEN is_step THEN {_SOUND_STEP}
                    WHEN is_stats THEN {" AND ".join(["true", *bounds])}
                    ELSE true
                END, false) AS sound
            FROM (
                SELECT line, unnest(try(json_transform(decode(line), '{json.dumps(wanted)}')))
                FROM block
            )"""
        )
        table = pa.table(parsed)
        known = table["schema_version"].filter(pc.less_equal(table["schema_version"], 1000))
        refuse_newer(block.path, pc.max(known).as_py() or 0, SCHEMA_VERSION)
        flags = ("sound", "is_stats", "is_routine", "is_start")
        sound, is_stats, is_routine, is_start = (table[name].to_numpy().copy() for name in flags)
        starts = []
        for index in np.flatnonzero(sound & is_start).tolist():
            sound[index] = (start := _start(lines[index].as_py())) is not None
            if start is not None:
                starts.append(start | {key: table[key][index].as_py() for key in columns.WHERE})
        places = table.select([*columns.WHERE, "timestamp", "is_step", "is_stats"])
        numbered = places.append_column("line", pa.array(np.arange(len(table))))
        cursor.register("placed", numbered.filter(sound))
        tallies = pa.table(cursor.sql(_TALLIES)).to_pylist()

    def logged(chosen: Any) -> pa.Table:
        rows = np.flatnonzero(sound & chosen)
        log = table.select([name for name in LOG if name in wanted]).take(rows)
        return log.append_column("data", lines.take(rows).cast(pa.large_string()))

    stats = table.select([name for name in STATS if name in wanted]).filter(sound & is_stats)
    damaged = [index for index in np.flatnonzero(~sound).tolist() if lines[index].as_py().strip()]
    others = logged(~is_stats & ~is_routine)
    return Parsed(len(lines), damaged, tallies, starts, stats, logged(is_routine), others)


_TALLIES = f"""SELECT attempt, rank, count(*) AS count, min(line, {LINES_NAMED}) AS lines,
        min(step) FILTER (is_step) AS first_step, max(step) FILTER (is_step) AS last_step,
        min(timestamp) FILTER (is_step) AS first_time, max(timestamp) FILTER (is_step) AS last_time,
        max(step) AS highest_step, min(step) FILTER (is_step OR is_stats) AS changed_from,
        max(timestamp) AS last_event
    FROM placed GROUP BY attempt, rank"""


def _start(line: bytes) -> Row | None:
    try:
        _Start.model_validate_json(line)
    except ValidationError:
        return None
    return dict(json.loads(line))


def _lines(block: Block) -> pa.Array:
    """Without a copy, and without an empty last line: one bad line slows its neighbours down."""
    with pa.OSFile(os.fsencode(block.path)) as file:
        file.seek(block.start)
        data = file.read_buffer(block.stop - block.start)
    feeds = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n"))
    offsets = np.r_[0, feeds + 1, data.size]
    buffers = [None, pa.py_buffer(offsets), data]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
