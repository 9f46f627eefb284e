"""Finds the Parquet files that plugins have written, and sets aside the unreadable ones."""

from __future__ import annotations

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from opwatch.analysis import sql
from opwatch.analysis.database import THREADS
from opwatch.analysis.progress import Progress
from opwatch.errors import OpwatchError
from opwatch.files.parquet_parts import DAMAGE, open_part

STATS, FIELDS, PARAMS = "*/stats-*.parquet", "*/fields-*.parquet", "*/_params/params-*.parquet"
SAMPLES = "*/samples-*.parquet"
TEXT_DUMPS = "*/part-[0-9]*-[0-9]*"
PART_VERSION = 1
_OURS = ["schema_version", "attempt", "step", "rank"]


@dataclass(frozen=True)
class Part:
    path: Path
    plugin: str
    schema: pa.Schema
    values: int  # in all columns, which tells its size in memory
    attempt: int
    first_step: int
    rows: int


class Parts:
    """The files of one kind that have the `needed` columns: another plugin's may be named alike.

    DuckDB does not look at checksums, so `check` has to come before it reads any values.
    """

    def __init__(self, run_dir: Path, pattern: str, needed: set[str]) -> None:
        self._run_dir, self._pattern, self._needed = run_dir, pattern, needed
        self._stamps: dict[Path, tuple[int, int]] = {}  # the size and time of each file
        self._parts: dict[Path, Part] = {}
        self._unchecked: set[Path] = set()
        self._damaged: set[Path] = set()

    def sound(self) -> list[Part]:
        return [part for _, part in sorted(self._parts.items())]

    def damaged(self) -> list[str]:
        return [str(path.relative_to(self._run_dir)) for path in sorted(self._damaged)]

    def scan(self) -> float | None:
        """None if no file has changed, and else the lowest step that may have."""
        before, self._stamps = self._stamps, {}
        for path in self._run_dir.glob(self._pattern):
            with suppress(FileNotFoundError):
                status = path.stat()
                self._stamps[path] = status.st_size, status.st_mtime_ns
        steps: list[float] = []
        for path in sorted({path for path, _ in before.items() ^ self._stamps.items()}):
            old = self._forget(path)
            added_from = self._open(path, old) if path in self._stamps else None
            firsts = (part.first_step for part in (old, self._parts.get(path)) if part)
            steps.append(min(firsts, default=math.inf) if added_from is None else added_from)
        return min(steps, default=None)

    def check(self, progress: Progress, most_bytes: float = math.inf) -> bool:
        """Read the files that have not been checked yet. Whether any of them is damaged."""
        paths = []
        for path in sorted(self._unchecked):
            if (most_bytes := most_bytes - self._stamps[path][0]) >= 0:
                paths.append(path)
        self._unchecked -= {*paths}
        before = len(self._damaged)
        pool = ThreadPoolExecutor(THREADS)
        try:
            verdicts = pool.map(_is_sound, paths)
            for path in progress.over("checking Parquet files", paths):
                if not next(verdicts):
                    self._forget(path)
                    self._damaged.add(path)
        finally:
            pool.shutdown(cancel_futures=True)
        return len(self._damaged) > before

    def _forget(self, path: Path) -> Part | None:
        self._unchecked.discard(path)
        self._damaged.discard(path)
        return self._parts.pop(path, None)

    def _open(self, path: Path, old: Part | None) -> int | None:
        """If the file has only gained rows since it was `old`, the lowest step among them."""
        try:
            with open_part(path) as file:
                schema, values = file.schema_arrow, _values(file.metadata)
                if not {*schema.names} >= {*_OURS}:
                    return None
                keys = file.read(_OURS[:3], use_threads=False)
                version, attempt, step = (int(pc.min(key).as_py() or 0) for key in keys.columns)
        except DAMAGE:
            self._damaged.add(path)
            return None
        refuse_newer(path, version, PART_VERSION)
        if not {*schema.names} >= self._needed:
            return None
        plugin = path.relative_to(self._run_dir).parts[0]
        self._parts[path] = Part(path, plugin, schema, values, attempt, step, len(keys))
        self._unchecked.add(path)
        if old and (old.schema, old.first_step) == (schema, step) and old.rows < len(keys):
            return int(pc.min(keys["step"][old.rows :]).as_py() or 0)
        return None


def _is_sound(path: Path) -> bool:
    """Decodes every page, since files of the first release have no checksums."""
    try:
        with open_part(path) as file:
            table = file.read(use_threads=False)
            table.validate(full=True)
            return bool(len(table) == file.metadata.num_rows)
    except DAMAGE:
        return False


def _values(metadata: pq.FileMetaData) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return sum(group.column(i).num_values for group in groups for i in range(group.num_columns))


def refuse_newer(path: Path, version: int, known: int) -> None:
    if version > known:
        raise OpwatchError(
            f"{path} has schema_version {version}, and this opwatch reads up to {known}; "
            "upgrade opwatch to read it"
        )


def selects(parts: list[Part]) -> list[str]:
    """One query for each set of files that are alike. Their union by name has all the rows."""
    alike: dict[tuple[str, pa.Schema], list[Path]] = defaultdict(list)
    for part in parts:
        alike[part.plugin, part.schema].append(part.path)
    depths: dict[str, set[int]] = defaultdict(set)
    for _, schema in alike:
        for field in schema:
            depths[field.name.lower()].add(depth(field.type))

    def column(name: str) -> str:
        quoted = sql.identifier(name)
        # No SQL type holds both a number and a list of them.
        value = f"to_json({quoted})" if len(depths[name.lower()]) > 1 else quoted
        return f"{value} AS {sql.identifier(f'{name}_') if name.lower() == 'plugin' else quoted}"

    return [
        f"SELECT {sql.literal(plugin)} AS plugin, "
        + ", ".join(column(name) for name in schema.names if name != "schema_version")
        + f" FROM {sql.read_parquet(paths)}"
        for (plugin, schema), paths in alike.items()
    ]


def depth(kind: pa.DataType) -> int:
    return 1 + depth(kind.value_type) if pa.types.is_list(kind) else 0
