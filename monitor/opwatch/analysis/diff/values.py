"""Compares two columns of dumped values row by row, whatever their depth and type."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opwatch.analysis.diff.result import Tolerance


class Rows(NamedTuple):
    """For each row: whether it differs, by how much of its magnitude, and where first."""

    differs: NDArray[np.bool_]
    size: NDArray[np.float64]
    first: NDArray[np.int64]  # -1: the shapes differ


def compare(
    a: pa.Array, b: pa.Array, tolerance: Tolerance, scales: tuple[Any, Any] = (1, 1)
) -> Rows:
    """`scales` divide the sides; each is a number, or one for each row."""
    count = len(a)
    result = Rows(np.ones(count, bool), np.full(count, np.inf), np.full(count, -1))
    owners = np.arange(count)  # the row of each item
    misshapen = np.zeros(count, bool)
    while pa.types.is_list(a.type) and pa.types.is_list(b.type):
        lengths, others = (pc.list_value_length(x).fill_null(0).to_numpy() for x in (a, b))
        if not (same := lengths == others).all():
            misshapen[owners[~same]] = True
            a, b, owners, lengths = a.filter(same), b.filter(same), owners[same], lengths[same]
        a, b, owners = a.flatten(), b.flatten(), np.repeat(owners, lengths)
    if len(a) and (pa.types.is_list(a.type) or pa.types.is_list(b.type)):
        return result
    bad, size = _items(a, b, owners, count, tolerance, scales)
    rows, firsts = np.unique(owners[bad], return_index=True)
    result.differs[:] = misshapen
    result.differs[rows] = True
    result.size[~misshapen] = size[~misshapen]
    result.first[rows] = bad[firsts] - np.searchsorted(owners, rows)
    result.first[misshapen] = -1
    return result


def item(row: pa.Array, index: int) -> Any:
    while pa.types.is_list(row.type):
        row = row.flatten()
    return row[index].as_py()


def shape(row: pa.Array) -> list[int]:
    sizes = []
    while pa.types.is_list(row.type) and len(row):
        row = row[:1].flatten()
        sizes.append(len(row))
    return sizes


def _items(
    a: pa.Array,
    b: pa.Array,
    owners: NDArray[np.int64],
    count: int,
    tolerance: Tolerance,
    scales: tuple[Any, Any],
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The items that differ, and each row's largest gap as a share of its largest value."""
    x, y = (side.to_numpy(zero_copy_only=False) for side in (a, b))
    if x.dtype.kind not in "fiub" or y.dtype.kind not in "fiub":
        return np.flatnonzero(x.astype(object) != y.astype(object)), np.full(count, np.inf)
    whole = "f" not in (x.dtype.kind, y.dtype.kind)  # ids and labels are right or wrong
    if not whole and any(np.any(scale != 1) for scale in scales):
        x, y = (v / np.broadcast_to(s, count)[owners] for v, s in zip((x, y), scales, strict=True))
    unequal = np.flatnonzero((x != y) & ((x == x) | (y == y)))
    peak, largest = np.zeros(count), np.zeros(count)
    if len(unequal):
        with np.errstate(all="ignore"):
            for side in x, y:
                np.maximum.at(peak, owners, np.nan_to_num(np.abs(side, dtype=float), posinf=0))
            gaps = np.abs(x[unequal].astype(float) - y[unequal])
            gaps[np.isnan(gaps)] = np.inf
            np.maximum.at(largest, owners[unequal], gaps / peak[owners[unequal]])
        if not (whole or tolerance.exact):
            unequal = unequal[gaps > tolerance.atol + tolerance.rtol * peak[owners[unequal]]]
    return unequal, largest
