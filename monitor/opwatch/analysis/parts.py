"""Finds the Parquet files that plugins have written, and sets aside the unreadable ones."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opwatch.analysis import sql
from opwatch.errors import OpwatchError

STATS, FIELDS, PARAMS = "*/stats-*.parquet", "*/fields-*.parquet", "*/_params/params-*.parquet"
TEXT_DUMPS = "*/part-[0-9]*-[0-9]*"
PART_VERSION = 1
_OURS = {"schema_version", "attempt", "step", "rank"}


@dataclass(frozen=True)
class Part:
    path: Path
    plugin: str
    schema: pa.Schema
    values: int  # in all columns, which tells its size in memory


def find(run_dir: Path, pattern: str, needed: set[str], damaged: list[str]) -> list[Part]:
    """The files that have the `needed` columns: another plugin's may be named like ours."""
    parts = []
    for path in sorted(run_dir.glob(pattern)):
        relative = path.relative_to(run_dir)
        try:
            with pq.ParquetFile(path) as file:
                schema, metadata = file.schema_arrow, file.metadata
                if not set(schema.names) >= _OURS:
                    continue
                versions = file.read(["schema_version"], use_threads=False)[0][:1].to_pylist()
        except (OSError, pa.ArrowException):
            damaged.append(str(relative))
            continue
        refuse_newer(path, max(versions, default=0), PART_VERSION)
        if set(schema.names) >= needed:
            parts.append(Part(path, relative.parts[0], schema, _values(metadata)))
    return parts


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
