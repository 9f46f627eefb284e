"""The words that one scan leaves, on either device, and the statistics that they stand for."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Four float64 (the last is the sum of squared distances from the mean), then integers.
MIN, MAX, MEAN, SQUARES, FINGERPRINT, FIRST_COUNT = range(6)
COUNTS = (
    "num_zero",
    "num_nan",
    "num_inf",
    "fp16_overflow",
    "fp16_flush",
    "fp8_overflow",
    "fp8_flush",
)
FIRST_BIN = FIRST_COUNT + len(COUNTS)
LOWEST_EXPONENT, HIGHEST_EXPONENT = -149, 127  # of float32
BINS = HIGHEST_EXPONENT - LOWEST_EXPONENT + 1

Columns = dict[str, NDArray[Any]]


def width(histogram: bool) -> int:
    return FIRST_BIN + BINS * histogram


def statistics(rows: NDArray[np.int64], numel: NDArray[np.int64]) -> Columns:
    """One array for each statistic. Those of the finite values are NaN where there is none."""
    counts = {name: rows[:, FIRST_COUNT + i] for i, name in enumerate(COUNTS)}
    finite = numel - counts["num_nan"] - counts["num_inf"]
    floats = np.where(finite[:, None] > 0, rows[:, :FINGERPRINT].view(np.float64), np.nan)
    with np.errstate(all="ignore"):
        std = np.sqrt(np.maximum(floats[:, SQUARES], 0) / finite)
        l2 = np.where(finite > 0, np.hypot(floats[:, MEAN], std) * np.sqrt(finite), 0.0)
    # Adding zero turns -0.0 into 0.0, between which the devices choose differently.
    low, high, mean = (floats[:, word] + 0.0 for word in (MIN, MAX, MEAN))
    return {"min": low, "max": high, "mean": mean, "std": std, "l2": l2, **counts}


def fingerprints(rows: NDArray[np.int64]) -> list[str]:
    return [f"{word:016x}" for word in rows[:, FINGERPRINT].view(np.uint64).tolist()]


def histograms(rows: NDArray[np.int64]) -> tuple[list[int], list[list[int]]]:
    """For each row, its lowest exponent, and the counts from there to its highest."""
    bins = rows[:, FIRST_BIN:]
    used = bins != 0
    starts = used.argmax(1)
    stops = np.where(used.any(1), BINS - used[:, ::-1].argmax(1), 0)
    counts = [row[a:b].tolist() for row, a, b in zip(bins, starts, stops, strict=True)]
    return np.where(stops > 0, starts + LOWEST_EXPONENT, 0).tolist(), counts
