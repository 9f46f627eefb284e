"""Parquet files that survive a kill, and that pandas and DuckDB read as one table."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opwatch.files.spool import Quota

PART_BYTES = 64 << 20
# Under both, a file takes the next flush too. Else a week's run would leave 200,000 small files.
SMALL_BYTES, SMALL_GROUPS = 4 << 20, 64
DAMAGE = (OSError, ValueError, pa.ArrowException)  # what reading a damaged file raises


@contextmanager
def open_part(path: Path) -> Iterator[pq.ParquetFile]:
    """Reading checks the pages' checksums. The path goes as bytes, since it may not be UTF-8."""
    with pa.OSFile(os.fsencode(path)) as file:
        yield pq.ParquetFile(file, page_checksum_verification=True)


class ParquetParts:
    """Gathers Arrow tables into files `STEM-NNNNNN.parquet`, which are whole at every moment.

    Numbering starts at 0 and replaces older files, so put the rank and attempt in `stem`. All files
    have the same columns: a new one is added to earlier files as nulls, and one that changes type
    goes on as `NAME#2`.
    """

    def __init__(self, folder: Path | str, stem: str, quota: Quota | None = None) -> None:
        self._folder, self._stem, self._quota = Path(folder), stem, quota or Quota()
        self._schema = self._stored_schema = pa.schema([])
        self._tables: list[pa.Table] = []
        self._bytes = 0
        self._groups: list[pa.Table] = []  # of the last file, while it is small
        self._sizes = [0]  # of each file
        self._first: int | None = None  # the first file's number
        pa.array([0])  # imports pandas, which must not race with a DataLoader's fork on a thread

    def add(self, table: pa.Table) -> None:
        """Add a table's rows."""
        if not self._admit(table.schema):
            table = table.rename_columns([self._place(column) for column in table.schema])
        self._tables.append(table)
        self._bytes += table.get_total_buffer_size()
        if self._bytes >= min(PART_BYTES, self._quota.left):
            self.flush()

    def flush(self) -> None:
        """Write what was added. Past the quota, write the rows that fit and raise `Quota.Spent`."""
        if not self._tables:
            return
        tables, self._tables, self._bytes = self._tables, [], 0
        if self._schema != self._stored_schema:
            self._widen_files()
        table = self._joined(tables)
        if table.nbytes < SMALL_BYTES:  # the same bytes each time, and no chunk for every step
            table = table.combine_chunks()
        before, left = self._sizes[-1], max(self._quota.left, 0)
        # Earlier row groups keep their bytes, so a reader that holds the old footer is still right.
        rows, data = len(table), self._encode([*self._groups, table])
        while rows and data.size - before > left:
            rows = min(int(rows * 0.9 * left / (data.size - before)), rows - 1)
            data = self._encode([*self._groups, table.slice(0, rows)])
        if rows:
            self._publish(len(self._sizes) - 1, data)
            self._keep_if_small(table.slice(0, rows))
        if rows < len(table):
            raise Quota.Spent

    def _admit(self, schema: pa.Schema) -> bool:
        try:
            self._schema = pa.unify_schemas([self._schema, schema])
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            return False
        return True

    def _place(self, column: pa.Field) -> str:
        names = (f"{column.name}#{n}" if n > 1 else column.name for n in count(1))
        return next(name for name in names if self._admit(pa.schema([column.with_name(name)])))

    def _joined(self, tables: Sequence[pa.Table]) -> pa.Table:
        return pa.concat_tables([self._schema.empty_table(), *tables], promote_options="default")

    def _keep_if_small(self, table: pa.Table) -> None:
        size = sum(group.nbytes for group in (*self._groups, table))
        if size < SMALL_BYTES and len(self._groups) + 1 < SMALL_GROUPS:
            self._groups.append(table)
        else:
            self._groups = []
            self._sizes.append(0)

    def _widen_files(self) -> None:
        self._groups = [self._joined([group]) for group in self._groups]
        for number in range(len(self._sizes) - 1):
            try:
                with open_part(self._path(number)) as file:
                    table = file.read(use_threads=False)
            except DAMAGE:  # written again, with new checksums, it would pass for a sound file
                continue
            data = self._encode([self._joined([table])])
            if data.size - self._sizes[number] > self._quota.left:
                raise Quota.Spent
            self._publish(number, data)
        self._stored_schema = self._schema

    def _encode(self, groups: Sequence[pa.Table]) -> pa.Buffer:
        # Dictionaries and statistics help with the flat columns, and only slow tensors down.
        flat = [column.name for column in self._schema if not pa.types.is_nested(column.type)]
        # A minimum and maximum leave NaN out, and a reader that trusts them would pass it over.
        ordered = [name for name in flat if not pa.types.is_floating(self._schema.field(name).type)]
        floats = [path for column in self._schema if (path := _float_items(column))]
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(
            sink,
            self._schema,
            compression="zstd",
            use_dictionary=flat,
            write_statistics=ordered,
            write_page_checksum=True,
            use_byte_stream_split=floats,  # the zero bytes of a widened float then take no room
        ) as writer:
            for group in groups:
                writer.write_table(group)
        return sink.getvalue()

    def _path(self, number: int) -> Path:
        if self._first is None:  # A plugin that was replaced in mid-run has left its files.
            earlier = self._folder.glob(f"{glob.escape(self._stem)}-{'[0-9]' * 6}.parquet")
            self._first = max((int(path.stem[-6:]) + 1 for path in earlier), default=0)
        return self._folder / f"{self._stem}-{self._first + number:06d}.parquet"

    def _publish(self, number: int, data: pa.Buffer) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._path(number)
        unfinished = path.with_name(f".{path.stem}.tmp")  # no reader takes it for data
        try:
            with unfinished.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        except OSError:
            with suppress(OSError):
                unfinished.unlink()
            raise
        self._quota.left -= data.size - self._sizes[number]
        self._sizes[number] = data.size


def _float_items(column: pa.Field) -> str | None:
    """Parquet's path to the numbers, if the column holds lists of floats."""
    path, kind = column.name, column.type
    while pa.types.is_list(kind):
        path, kind = f"{path}.list.element", kind.value_type
    return path if path != column.name and kind in (pa.float32(), pa.float64()) else None
