"""Reads a tensor's shape against a model's input: which row and token is each element of?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from opwatch.batches.inputs import Placement


class Fit(IntEnum):
    """How much of the input's shape a tensor shows."""

    ONLY_ROW = 0
    FLATTENED = 1
    ROWS = 2
    ROWS_AND_TOKENS = 3


class Axes(NamedTuple):
    """`shape` is the tensor's, with a flattened axis taken apart."""

    fit: Fit
    shape: Sequence[int]
    rows: int | None
    tokens: int | None = None

    def extent(self, axis: int | None, elements: range) -> tuple[int, int]:
        """The lowest and the highest index along `axis` of some consecutive elements."""
        if axis is None:
            return 0, 0
        stride, size = math.prod(self.shape[axis + 1 :]), self.shape[axis]
        first, last = elements[0] // stride, elements[-1] // stride
        return (first % size, last % size) if first // size == last // size else (0, size - 1)


def axes_of(shape: tuple[int, ...], given: Placement, sequence_first: bool) -> Axes | None:
    """None if it has no axis of rows, or two that could be. `sequence_first`: some layer is."""
    rows, tokens = len(given.rows), given.tokens
    # A language model's loss leaves out one token.
    lengths = () if tokens is None else (tokens, tokens - 1) if tokens > 2 else (tokens,)
    may_swap = sequence_first or given.axis == 1
    if shape[:2] == (rows, rows) and may_swap and rows > 1:
        is_kept = sequence_first and given.axis == 1 and tokens == rows
        return Axes(Fit.ROWS_AND_TOKENS, shape, 1, 0) if is_kept else None
    if shape[:1] == (rows,):
        later = [at for at, size in enumerate(shape) if at and size == tokens]
        if len(shape) > 1 and shape[1] in lengths and (len(shape) < 4 or later in ([], [1])):
            return Axes(Fit.ROWS_AND_TOKENS, shape, 0, 1)
        fit = Fit.ROWS_AND_TOKENS if later and len(shape) > 3 else Fit.ROWS
        return Axes(fit, shape, 0, 2 if later == [2] and len(shape) == 4 else None)
    if shape[1:2] == (rows,) and shape[0] in lengths:
        return Axes(Fit.ROWS_AND_TOKENS, shape, 1, 0)
    if shape[1:2] == (rows,) and len(shape) > 2 and may_swap:
        return Axes(Fit.ROWS, shape, 1)
    for length in lengths if 0 < len(shape) < 3 else ():
        if shape[0] == rows * length and (rows == 1 or not may_swap):
            return Axes(Fit.FLATTENED, (rows, length, *shape[1:]), 0, 1)
        if shape[0] == rows * length and sequence_first and given.axis == 1:
            return Axes(Fit.FLATTENED, (length, rows, *shape[1:]), 1, 0)
    return Axes(Fit.ONLY_ROW, shape, None) if rows == 1 else None
