"""The records of a step, as events and as a table. A change to either needs a new version."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opwatch_plugins.tensor_stats import row
from opwatch_plugins.tensor_stats.scanner import Scanned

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
    sources: list[Scanned]
    rows: NDArray[np.int64]
    statistics: row.Columns
    fingerprint: bool

    def events(self) -> Iterator[dict[str, Any]]:
        columns = {n: c if isinstance(c, list) else c.tolist() for n, c in self._columns().items()}
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))

    def table(self, attempt: int, rank: int) -> pa.Table:
        count = len(self.sources)
        run = {
            "schema_version": SCHEMA_VERSION,
            "attempt": attempt,
            "step": self.step,
            "rank": rank,
        }
        columns = {name: np.full(count, value) for name, value in run.items()} | self._columns()
        return pa.table([columns.get(name, [None] * count) for name in SCHEMA.names], schema=SCHEMA)

    def _columns(self) -> dict[str, Any]:
        count = len(self.sources)
        names, kinds, calls, dtypes, shapes, sizes, *_ = map(list, zip(*self.sources, strict=True))
        spelt = {dtype: str(dtype).removeprefix("torch.") for dtype in set(dtypes)}
        columns: dict[str, Any] = {
            "position": np.arange(count) + self.first_position,
            "name": names,
            "kind": kinds,
            "call": calls,
            "training": np.full(count, self.training),
            "loss_scale": [self.loss_scale] * count,
            "dtype": [spelt[dtype] for dtype in dtypes],
            "shape": [list(shape) for shape in shapes],
            "numel": sizes,
            **self.statistics,
        }
        if self.fingerprint:
            columns["fingerprint"] = row.fingerprints(self.rows)
        if self.rows.shape[1] > row.FIRST_BIN:
            columns["histogram_start"], columns["histogram"] = row.histograms(self.rows)
        return columns
