"""The records as TensorBoard scalars and histograms."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from opwatch import ConfigError
from opwatch_plugins.tensor_stats import row
from opwatch_plugins.tensor_stats.records import Records

_SCALARS = ("min", "max", "mean", "std", "l2")


def writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ConfigError(
            f"tensorboard: true needs TensorBoard: pip install 'opwatch[tensorboard]' ({error})"
        ) from None
    return SummaryWriter


class Board:
    """Counts are shown as shares of the tensor, from the first step at which they are not zero."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._class = folder, writer_class()
        self._writer: Any = None
        self._counted: set[str] = set()

    def add(self, records: Records) -> None:
        writer = self._writer = self._writer or self._class(str(self._folder))
        for record in records.events():
            name = record["name"] + (f" call {record['call']}" if record["call"] else "")
            for statistic in _SCALARS:
                writer.add_scalar(f"{name}/{statistic}", record[statistic], records.step)
            for count in row.COUNTS:
                tag = f"{name}/{count.removeprefix('num_')}_share"
                if record[count] or tag in self._counted:
                    self._counted.add(tag)
                    writer.add_scalar(tag, record[count] / max(record["numel"], 1), records.step)
            if counts := record.get("histogram"):
                bins = list(enumerate(counts, record["histogram_start"]))
                writer.add_histogram_raw(
                    f"{name}/log2_magnitude",
                    min=bins[0][0],
                    max=bins[-1][0] + 1,
                    num=sum(counts),
                    sum=math.fsum(n * (exponent + 0.5) for exponent, n in bins),
                    sum_squares=math.fsum(n * (exponent + 0.5) ** 2 for exponent, n in bins),
                    bucket_limits=[exponent + 1 for exponent, _ in bins],
                    bucket_counts=counts,
                    global_step=records.step,
                )

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
