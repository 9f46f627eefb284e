"""Reads a folder's event files, each time as far as they have come, and each line only once."""

from __future__ import annotations

import codecs
import math
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from opwatch.analysis import columns, event_blocks, sql
from opwatch.analysis.database import THREADS, Database, Row
from opwatch.analysis.event_blocks import LINES_NAMED, LOG, STATS, Block, Parsed
from opwatch.analysis.store import Store
from opwatch.errors import OpwatchError
from opwatch.events.folder import EVENT_FILES

BLOCK_BYTES = 32 << 20
_MARK_BYTES = 1024
_TYPED = "* REPLACE (data::JSON AS data)"
_LOWEST = ("first_step", "first_time")
_HIGHEST = ("last_step", "last_time", "highest_step", "last_event")


class Replaced(OpwatchError):
    """A file no longer begins with what was read from it."""


@dataclass
class Corruption:
    file: str
    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add(self, count: int, lines: Iterable[int]) -> None:
        self.count += count
        self.first_lines = sorted([*self.first_lines, *lines])[:LINES_NAMED]


@dataclass
class EventFile:
    damage: Corruption
    offset: int = 0
    mark: bytes = b""  # the bytes before `offset`
    lines: int = 0
    # For each attempt and rank: how many lines, the first few, and the span of steps and times.
    tallies: dict[tuple[int, int], Row] = field(default_factory=dict)


class EventFiles:
    def __init__(
        self, database: Database, run_dir: Path, scratch: Path, unneeded: Collection[str]
    ) -> None:
        self.files: dict[Path, EventFile] = {}
        self.starts: dict[int, Row] = {}  # of each attempt's lowest rank
        self.names: set[str] = set()  # of the notable events
        self._database, self._run_dir = database, run_dir
        self._wanted = {k: kind for k, kind in (STATS | columns.STEP).items() if k not in unneeded}
        # Routine steps stand apart, so that a search for other events need not pass over them.
        self._stats, self._steps, self._others = (Store(scratch) for _ in range(3))
        self._serial = 0

    def read(self, whole_lines: bool) -> float | None:
        """None if nothing is new, and else the lowest step that has new records, or infinity.

        With `whole_lines`, a line that is still being written is left for the next time.
        """
        blocks = []
        for path in sorted({*self._run_dir.glob(EVENT_FILES), *self.files}):
            known = self.files.setdefault(path, EventFile(Corruption(path.name)))
            blocks += [Block(path, *span) for span in pairwise(_bounds(path, known, whole_lines))]
        changed_from = math.inf
        pool = ThreadPoolExecutor(THREADS)
        try:
            # A few blocks at a time, lest parsed ones pile up in memory.
            batches = [blocks[at : at + 4 * THREADS] for at in range(0, len(blocks), 4 * THREADS)]
            results = (parsed for batch in batches for parsed in pool.map(self._parse, batch))
            for block in self._database.progress.over("reading events", blocks):
                changed_from = min(changed_from, self._take(self.files[block.path], next(results)))
        finally:
            pool.shutdown(cancel_futures=True)
        return changed_from if blocks else None

    def stats(self) -> str:
        return sql.union([sql.no_rows(STATS), *self._stats.selects()])

    def steps(self) -> str:
        """Only the routine ones."""
        return sql.union([sql.no_rows(LOG), *self._steps.selects(_TYPED)])

    def notable(self) -> str:
        """All other events. `serial` numbers them in the order of reading."""
        return sql.union([sql.no_rows(LOG), *self._others.selects(_TYPED)])

    def _parse(self, block: Block) -> Parsed:
        parsed = event_blocks.parse(self._database, self._wanted, block)
        return parsed._replace(
            stats=self._stats.prepare(parsed.stats), steps=self._steps.prepare(parsed.steps)
        )

    def _take(self, file: EventFile, parsed: Parsed) -> float:
        serials = pa.array(np.arange(len(parsed.others)) + self._serial)
        self._serial += len(serials)
        self.names.update(parsed.others["event"].unique().to_pylist())
        self._others.add(self._others.prepare(parsed.others.append_column("serial", serials)))
        self._steps.add(parsed.steps)
        self._stats.add(parsed.stats)
        for start in parsed.starts:
            if start["rank"] <= self.starts.get(start["attempt"], start)["rank"]:
                self.starts[start["attempt"]] = start
        file.damage.add(len(parsed.damaged), (file.lines + at + 1 for at in parsed.damaged))
        for tally in parsed.tallies:
            tally["lines"] = [file.lines + at + 1 for at in tally["lines"]]
            key = tally["attempt"], tally["rank"]
            file.tallies[key] = merged([file.tallies[key], tally]) if key in file.tallies else tally
        file.lines += parsed.lines
        steps = (tally["changed_from"] for tally in parsed.tallies)
        return min((step for step in steps if step is not None), default=math.inf)


def merged(tallies: list[Row]) -> Row:
    def known(key: str) -> list[Any]:
        return [tally[key] for tally in tallies if tally[key] is not None]

    total: Row = {key: min(known(key), default=None) for key in _LOWEST}
    for key in _HIGHEST:
        total[key] = max(known(key), default=None)
    total["lines"] = [line for tally in tallies for line in tally["lines"]][:LINES_NAMED]
    return tallies[0] | total | {"count": sum(tally["count"] for tally in tallies)}


def _bounds(path: Path, known: EventFile, whole_lines: bool) -> Iterator[int]:
    """Offsets of line starts, from `known.offset`, which moves to the last one."""
    try:
        with path.open("rb") as file:
            if _mark(file, known.offset) != known.mark:
                raise Replaced(f"{path} was replaced while it was being read")
            size = file.seek(0, 2)
            if whole_lines:
                size = _after_last_line(file, known.offset, size)
            file.seek(0)
            offset = known.offset or 3 * (file.read(3) == codecs.BOM_UTF8)
            while offset < size:
                yield offset
                file.seek(offset + BLOCK_BYTES)
                file.readline()
                offset = file.tell()
            yield size
            known.offset, known.mark = size, _mark(file, size)
    except OSError as error:
        kind = Replaced if known.offset else OpwatchError
        raise kind(f"cannot read {path}: {error.strerror}") from None


def _mark(file: BinaryIO, offset: int) -> bytes:
    start = file.seek(max(offset - _MARK_BYTES, 0))
    return file.read(offset - start)


def _after_last_line(file: BinaryIO, low: int, high: int) -> int:
    while high > low:
        start = file.seek(max(high - (1 << 16), low))
        if (feed := file.read(high - start).rfind(b"\n")) >= 0:
            return start + feed + 1
        high = start
    return low
