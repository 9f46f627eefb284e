"""Leads the rows of the model's tensors back to the batch, which the loop may have rearranged."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opwatch.plugin import Pass


def rows_in_batch(of_pass: Pass, rows: Sequence[int], exact: bool) -> Sequence[int]:
    """Empty if that cannot be told. `exact`: they are rows of a tensor with one for each sample."""
    if not rows or of_pass.batch is None or of_pass.arguments is None:
        return rows
    args, kwargs = of_pass.arguments
    given = next(filter(_has_rows, (*args, *kwargs.values())), None)
    fields = [f for f in of_pass.batch.fields.values() if _has_rows(f) and len(f) == of_pass.size]
    if given is None or not fields:
        return rows
    alike = [f.to(given) for f in fields if f.numel() == given.numel()]
    if any(_same(f.reshape(given.shape), given).all() for f in alike):
        return rows
    if len(given) != of_pass.size:  # sequence first, or several views of each sample
        return rows if exact else ()
    for field in (f for f in alike if f.shape == given.shape):
        square = field.dim() > 1 and field.shape[1] == len(field)
        if square and _same(field.transpose(0, 1), given).all():
            return ()
        matches = [_same(field, given[row]).reshape(len(field), -1).all(1) for row in rows]
        if all(match.sum() == 1 for match in matches):  # sorted by length, say
            return sorted({int(match.nonzero()) for match in matches})
    return rows


def _has_rows(value: object) -> bool:
    plain = type(value) is Tensor and value.layout is torch.strided
    return plain and isinstance(value, Tensor) and not value.is_nested and value.dim() > 0


def _same(one: Tensor, other: Tensor) -> Tensor:
    return (one == other) | (one.isnan() & other.isnan())
