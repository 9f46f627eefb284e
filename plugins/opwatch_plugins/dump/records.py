"""What the training thread hands to the writer."""

from __future__ import annotations

from dataclasses import dataclass

from opwatch.plugin import Readout
from opwatch_plugins.dump.columns import Column
from opwatch_plugins.dump.sampling import Indices

_OVERHEAD = 1024  # a generous size for the Python objects around the values


@dataclass(frozen=True)
class Samples:
    """The chosen samples of one batch, at one call of their modules."""

    step: int
    training: bool
    batch: int  # counts the batches since the last step ended
    call: int
    rows: Indices
    ids: list[str] | None
    contents: list[str] | None
    columns: dict[str, Column | None]  # None: not seen for this batch and call
    loss_scale: Readout | None  # GradScaler's, which gradients still include

    @property
    def nbytes(self) -> int:
        texts = sum(len(text) + 64 for texts in (self.ids, self.contents) for text in texts or ())
        values = sum(column.nbytes + _OVERHEAD for column in self.columns.values() if column)
        return self.rows.nbytes + texts + values


@dataclass(frozen=True)
class Parameter:
    step: int
    name: str
    device: int
    dtype: str
    shape: tuple[int, ...]
    values: Readout

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + _OVERHEAD
