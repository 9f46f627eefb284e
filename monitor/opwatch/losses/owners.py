"""Says which sample, or which packed document, each element of a term belongs to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwatch.batches.arrangement import Arrangement
from opwatch.batches.axes import Axes, Fit, axes_of
from opwatch.batches.inputs import Placement
from opwatch.batches.samples import BatchRows

Reading = tuple[Placement, Axes]
Reader = Callable[[tuple[int, ...]], Reading | None]


class Names(NamedTuple):
    """Lists with an entry for each sample. What is not established is None."""

    rows: Sequence[int | None]
    ids: Sequence[int | str | None]
    indices: Sequence[int | None]
    #: A packed document's tokens in its sample, and in its row.
    spans: Sequence[tuple[int, int] | None]
    bounds: Sequence[tuple[int, int] | None]


class Owned(NamedTuple):
    """Arrays of the shape of a term's values."""

    fit: Fit
    #: The number of each value's sample, or one past the last for a value that is nobody's.
    owners: NDArray[Any]
    #: The place in its row of the model's input token that each value is of, if it has one.
    positions: NDArray[Any] | None
    #: By how many tokens the term is shorter than the input.
    shortened: int = 0


class Owners:
    def __init__(self, names: Names, read: Reader, rows: BatchRows | None = None) -> None:
        self.names, self._read, self.rows = names, read, rows
        self._by_row: dict[int | None, list[int]] = {}
        for at, row in enumerate(names.rows if rows is not None else ()):
            self._by_row.setdefault(row, []).append(at)
        self._is_packed = any(names.bounds)

    @classmethod
    def established(cls, arrangement: Arrangement) -> Owners:
        """From the values of the batch and of the model's inputs."""
        rows = arrangement.rows
        found = [each for row in range(rows.size) for each in rows.documents(row)]
        names = Names(
            [sample.row for sample, _, _ in found],
            [sample.id for sample, _, _ in found],
            [sample.dataset_index for sample, _, _ in found],
            [sample.span for sample, _, _ in found],
            [None if start is None or stop is None else (start, stop) for _, start, stop in found],
        )
        return cls(names, arrangement.reading_of, rows)

    @classmethod
    def in_order(
        cls, given: Placement, ids: Sequence[int | str] | None, indices: Sequence[int] | None
    ) -> Owners:
        """For a loop that has shown that it keeps the samples in the order of their draw."""

        def read(shape: tuple[int, ...]) -> Reading | None:
            axes = axes_of(shape, given, sequence_first=False)
            return None if axes is None else (given, axes)

        none = [None] * len(given.rows)
        return cls(Names(given.rows, ids or none, indices or none, none, none), read)

    def of(self, shape: tuple[int, ...], kept: tuple[int, ...]) -> Owned | None:
        """For elements of `shape`, of which the leading axes `kept` are left."""
        if not shape or (reading := self._read(shape)) is None:
            return None
        given, axes = reading
        is_flat = axes.fit is Fit.FLATTENED
        limit = 2 if is_flat else len(kept)
        if axes.rows is not None and axes.rows >= limit:
            return None
        has_tokens = axes.tokens is not None and axes.tokens < limit
        length = axes.shape[axes.tokens or 0] if has_tokens else 1
        positions = np.arange(length) + (given.offset or 0) if has_tokens else None
        grid = self._grid(given, positions)
        if grid is None:
            return None

        def spread(array: NDArray[Any]) -> NDArray[Any]:
            array = np.broadcast_to(array, (len(given.rows), length))
            array = array.T if axes.rows == 1 else array
            array = array.reshape(-1, 1) if is_flat else array
            return np.broadcast_to(array if len(kept) == 2 else array[:, 0], kept)

        known = None if positions is None or given.offset is None else spread(positions)
        shortened = (given.tokens or 0) - length if has_tokens else 0
        return Owned(Fit.ROWS_AND_TOKENS if is_flat else axes.fit, spread(grid), known, shortened)

    def _grid(self, given: Placement, positions: NDArray[Any] | None) -> NDArray[Any] | None:
        """The owner of each row of the model's input, or if it is packed of each of its tokens."""
        nobody = len(self.names.rows)
        if self.rows is None:
            return np.arange(nobody)[:, None]
        if not self._is_packed:
            return np.array([self._by_row.get(row, [nobody])[0] for row in given.rows])[:, None]
        if positions is None or given.offset is None:
            return None
        grid = np.full((len(given.rows), len(positions)), nobody)
        for line, row in zip(grid, given.rows, strict=True):
            for at in self._by_row.get(row, ()):
                start, stop = self.names.bounds[at] or (0, positions[-1] + 1)
                line[max(start - given.offset, 0) : max(stop - given.offset, 0)] = at
        return grid
