"""The Parquet format. docs/dump.md describes it; a change to it needs a new version."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow as pa

from opwatch.plugin import ParquetParts, Quota
from opwatch_plugins.dump.gather import as_numpy
from opwatch_plugins.dump.records import Parameter, Samples

SCHEMA_VERSION = 1
# pandas and Spark skip a folder that starts with "_", so the one above reads as fields alone.
PARAMS_FOLDER = "_params"
PIECE = 1 << 26  # values in one row of parameters: a Parquet page must stay under 2 GiB
LOSS_SCALE = "loss_scale"  # a column only of gradients that were taken under GradScaler

_RUN = [
    ("schema_version", pa.int32()),
    ("attempt", pa.int32()),
    ("step", pa.int64()),
    ("rank", pa.int32()),
]
KEY_COLUMNS = pa.schema(
    [
        *_RUN,
        ("training", pa.bool_()),
        ("batch", pa.int64()),
        ("row", pa.int64()),
        ("call", pa.int32()),
        ("id", pa.string()),
        ("content", pa.string()),
    ]
)
PARAMS = pa.schema(
    [
        *_RUN,
        ("name", pa.string()),
        ("dtype", pa.string()),
        ("shape", pa.list_(pa.int64())),
        ("start", pa.int64()),
        ("values", pa.list_(pa.float64())),
    ]
)


class ParquetFiles:
    def __init__(self, folder: Path, rank: int, attempt: int, quota: Quota) -> None:
        self._rank, self._attempt = rank, attempt
        suffix = f"{rank:03d}-{attempt:03d}"
        self._fields = ParquetParts(folder, f"fields-{suffix}", quota)
        self._params = ParquetParts(folder / PARAMS_FOLDER, f"params-{suffix}", quota)

    def add(self, record: Samples | Parameter) -> None:
        try:
            if isinstance(record, Samples):
                self._add_samples(record)
            else:
                self._add_parameter(record)
        except Quota.Spent:
            self.flush()  # the other kind may still fit
            raise

    def flush(self) -> None:
        self._fields.flush()
        self._params.flush()

    def _add_samples(self, samples: Samples) -> None:
        count = len(samples.rows)
        run = (SCHEMA_VERSION, self._attempt, samples.step, self._rank)
        keys = [np.full(count, value) for value in (*run, samples.training, samples.batch)]
        keys += [samples.rows, np.full(count, samples.call)]
        texts = [_strings(texts, count) for texts in (samples.ids, samples.contents)]
        table = pa.table([*keys, *texts], schema=KEY_COLUMNS)
        if samples.loss_scale is not None:
            table = table.append_column(LOSS_SCALE, [as_numpy(samples.loss_scale).repeat(count)])
        for name, column in samples.columns.items():
            if column is not None:
                table = table.append_column(name, column.arrow())
        self._fields.add(table)

    def _add_parameter(self, parameter: Parameter) -> None:
        values = as_numpy(parameter.values).reshape(-1)
        run = (SCHEMA_VERSION, self._attempt, parameter.step, self._rank)
        for start in range(0, len(values) or 1, PIECE):
            piece = values[start : start + PIECE].astype(np.float64)
            keys = (*run, parameter.name, parameter.dtype, parameter.shape, start)
            nested = pa.ListArray.from_arrays([0, len(piece)], piece)
            self._params.add(pa.table([*([key] for key in keys), nested], schema=PARAMS))


def _strings(texts: list[str] | None, count: int) -> pa.Array:
    if texts is None:
        return pa.nulls(count, pa.string())
    return pa.array([text.encode(errors="backslashreplace") for text in texts], pa.string())
