"""The records of a step, as events and as a table. A change to either needs a new version."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opwatch_plugins.tensor_stats import row
from opwatch_plugins.tensor_stats.sources import Sources

SCHEMA_VERSION = 1
SCHEMA = pa.schema(
    [
        ("schema_version", pa.int32()),
        ("attempt", pa.int32()),
        ("step", pa.int64()),
        ("rank", pa.int32()),
        ("position", pa.int64()),
        ("name", pa.string()),
        ("kind", pa.string()),
        ("call", pa.int64()),
        ("training", pa.bool_()),
        ("loss_scale", pa.float64()),
        ("dtype", pa.string()),
        ("shape", pa.list_(pa.int64())),
        ("numel", pa.int64()),
        *((name, pa.float64()) for name in ("min", "max", "mean", "std", "l2")),
        *((name, pa.int64()) for name in row.COUNTS),
        ("fingerprint", pa.string()),
        ("histogram_start", pa.int32()),
        ("histogram", pa.list_(pa.int64())),
    ]
)


@dataclass(frozen=True)
class Records:
    step: int
    first_position: int  # a step with evaluation in it comes in several pieces
    training: bool
    loss_scale: float | None
    sources: Sources
    rows: NDArray[np.int64]
    statistics: row.Columns
    fingerprint: bool

    def events(self) -> Iterator[dict[str, Any]]:
        columns = self.sources.columns | self._columns()
        names = [name for name in SCHEMA.names if name in columns or name == "loss_scale"]
        listed = (columns.get(name, [None] * len(self.sources)) for name in names)
        for values in zip(*(c if isinstance(c, list) else c.tolist() for c in listed), strict=True):
            yield dict(zip(names, values, strict=True))

    def table(self, attempt: int, rank: int) -> pa.Table:
        count = len(self.sources)
        run = {
            "schema_version": np.full(count, SCHEMA_VERSION, np.int32),
            "attempt": np.full(count, attempt, np.int32),
            "step": np.full(count, self.step),
            "rank": np.full(count, rank, np.int32),
        }
        columns = run | self.sources.arrays(SCHEMA) | self._columns()
        arrays = [columns[f.name] if f.name in columns else pa.nulls(count, f.type) for f in SCHEMA]
        return pa.Table.from_arrays(arrays, schema=SCHEMA)

    def _columns(self) -> dict[str, Any]:
        """Those that change from step to step, unless they are null."""
        count = len(self.sources)
        columns: dict[str, Any] = {
            "position": np.arange(count) + self.first_position,
            "training": np.full(count, self.training),
            **self.statistics,
        }
        if self.loss_scale is not None:
            columns["loss_scale"] = np.full(count, self.loss_scale)
        if self.fingerprint:
            columns["fingerprint"] = row.fingerprints(self.rows)
        if self.rows.shape[1] > row.FIRST_BIN:
            columns["histogram_start"], columns["histogram"] = row.histograms(self.rows)
        return columns
