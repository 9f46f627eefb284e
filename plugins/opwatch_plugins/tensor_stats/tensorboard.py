"""The records as TensorBoard scalars and histograms."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from opwatch import ConfigError
from opwatch_plugins.tensor_stats import row
from opwatch_plugins.tensor_stats.records import Records

_SCALARS = ("min", "max", "mean", "std", "l2")


def import_tensorboard() -> tuple[Any, Any]:
    """The classes of a file and of a step's summary."""
    try:
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils.tensorboard import FileWriter
    except ImportError as error:
        raise ConfigError(
            f"tensorboard: true needs TensorBoard: pip install 'opwatch[tensorboard]' ({error})"
        ) from None
    return FileWriter, Summary


class Board:
    """Counts are shown as shares of the tensor, from the first step at which they are not zero."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open, self._summary = import_tensorboard()
        self._writer: Any = None
        self._counted: set[str] = set()

    def add(self, records: Records) -> None:
        summary = self._summary()  # one for the step: an event for each number would hog the GIL
        show = summary.value.add
        for record in records.events():
            name = record["name"] + (f" call {record['call']}" if record["call"] else "")
            for statistic in _SCALARS:
                show(tag=f"{name}/{statistic}", simple_value=record[statistic])
            for count in row.COUNTS:
                tag = f"{name}/{count.removeprefix('num_')}_share"
                if record[count] or tag in self._counted:
                    self._counted.add(tag)
                    show(tag=tag, simple_value=record[count] / max(record["numel"], 1))
            if counts := record.get("histogram"):
                histogram = _histogram(counts, record["histogram_start"])
                show(tag=f"{name}/log2_magnitude", histo=histogram)
        self._writer = self._writer or self._open(str(self._folder))
        self._writer.add_summary(summary, records.step)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None  # one more flush follows


def _histogram(counts: list[int], start: int) -> dict[str, Any]:
    bins = list(enumerate(counts, start))
    return {
        "min": start,
        "max": start + len(counts),
        "num": sum(counts),
        "sum": math.fsum(n * (exponent + 0.5) for exponent, n in bins),
        "sum_squares": math.fsum(n * (exponent + 0.5) ** 2 for exponent, n in bins),
        "bucket_limit": [exponent + 1 for exponent, _ in bins],
        "bucket": counts,
    }
