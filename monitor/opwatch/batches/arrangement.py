"""How the rows of a model's input relate to those of the batch, which the loop may rearrange."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opwatch.batches.batch import Batch

_VALUES_A_ROW = 64


class Arrangement:
    """A `sketched` one keeps only a few values of each row. Making it never waits for a GPU."""

    def __init__(
        self,
        batch: Batch | None,
        arguments: tuple[Sequence[Any], Mapping[str, Any]] | None,
        size: int | None,
        sketched: bool = False,
    ) -> None:
        rows_of = _sketch if sketched else _rows
        self._size = size
        self._given: Tensor | None = None
        # Of the fields with as many elements: each in the input's shape; those that have that
        # shape already; and those of them that also have it with their first two axes swapped.
        self._reshaped: list[Tensor] = []
        self._alike: list[Tensor] = []
        self._transposed: list[Tensor] = []
        if batch is None or arguments is None:
            return
        given = next(filter(_has_rows, (*arguments[0], *arguments[1].values())), None)
        fields = [each for each in batch.fields.values() if _has_rows(each) and len(each) == size]
        if given is None or not fields:
            return
        self._given = rows_of(given)
        for field in (each for each in fields if each.numel() == given.numel()):
            self._reshaped.append(rows_of(field.reshape(given.shape)))
            if field.shape == given.shape:
                self._alike.append(self._reshaped[-1])
                if field.dim() > 1 and field.shape[1] == len(field):
                    self._transposed.append(rows_of(field.transpose(0, 1)))

    def rows_in_batch(self, rows: Sequence[int], exact: bool) -> Sequence[int]:
        given = self._given
        if not rows or given is None or any(_same(each, given).all() for each in self._reshaped):
            return rows
        if len(given) != self._size:  # sequence first, or several views of each sample
            return rows if exact else ()
        if any(_same(each, given).all() for each in self._transposed):
            return ()
        for field in self._alike:
            matches = [_same(field, given[row]).all(1) for row in rows]
            if all(match.sum() == 1 for match in matches):  # sorted by length, say
                return sorted({int(match.nonzero()) for match in matches})
        return rows


def _has_rows(value: Any) -> bool:
    plain = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return plain and value.dim() > 0 and value.numel() > 0


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(len(tensor), -1)


def _sketch(tensor: Tensor) -> Tensor:
    rows = _rows(tensor)
    return rows[:, :: max(rows.shape[1] // _VALUES_A_ROW, 1)].clone()


def _same(field: Tensor, given: Tensor) -> Tensor:
    field = field.to(given)
    return (field == given) | (field.isnan() & given.isnan())
