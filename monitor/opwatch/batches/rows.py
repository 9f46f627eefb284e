"""The rows of a value that belong to each sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from opwatch.batches import values
from opwatch.tensors.containers import is_keyed_jagged


@dataclass(frozen=True)
class Rows:
    """One field, cut into its samples."""

    #: Sample `i` is `values[bounds[i]:bounds[i + 1]]`, or `values[i]` when `bounds` is None.
    values: Any  # a tensor, an array or a list; never a nested tensor
    bounds: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.values) if self.bounds is None else len(self.bounds) - 1

    def __getitem__(self, sample: int) -> Any:
        """A view, not a copy."""
        if self.bounds is None:
            return self.values[sample]
        sample = range(len(self))[sample]
        return self.values[self.bounds[sample] : self.bounds[sample + 1]]

    def lengths(self) -> list[int]:
        """How many rows each sample has."""
        if self.bounds is None:
            return [1] * len(self)
        return [stop - start for start, stop in pairwise(self.bounds)]


def own_rows(value: Any) -> dict[str, Rows]:
    """Split a value by its first axis, or by the offsets that it carries itself."""
    if is_keyed_jagged(value):
        size = values.count(value) or 0
        bounds = values.bounds_of(value.lengths().reshape(-1).tolist())
        return {
            key: Rows(value.values(), bounds[index * size : (index + 1) * size + 1])
            for index, key in enumerate(value.keys())
        }
    if isinstance(value, torch.Tensor) and value.is_nested:
        jagged: Any = value
        if value.layout == torch.jagged and value.is_contiguous():
            return {"": Rows(jagged.values(), jagged.offsets().tolist())}
        return {"": Rows(list(value.unbind()))}
    return {"": Rows(value)}
