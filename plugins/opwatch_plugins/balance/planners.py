"""Planners that go by sample counts.

A planner numbers the samples of all ranks in rank order and returns the rank that each goes to.
Every rank computes the plan for itself, so it must depend on nothing but the arguments.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def homes(sizes: Ints) -> Ints:
    """The plan that moves nothing."""
    return np.repeat(np.arange(len(sizes)), sizes)


def plan_even(sizes: Ints) -> Ints:
    """Counts that differ by at most one, with the fewest moves. Ranks give their last samples."""
    if sizes.max() - sizes.min() <= 1:
        return homes(sizes)
    share, spare = divmod(int(sizes.sum()), len(sizes))
    quotas = np.full(len(sizes), share)
    quotas[np.argsort(-sizes, kind="stable")[:spare]] += 1
    owners = homes(sizes)
    rows = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
    owners[rows >= quotas[owners]] = homes(np.maximum(quotas - sizes, 0))
    return owners


def plan_fill_empty(sizes: Ints) -> Ints:
    """Paddle's plan: each empty rank takes the mean count from the end of a largest rank."""
    share = int(sizes.sum()) // len(sizes)
    if not share:  # Paddle ends the epoch here and loses these samples
        return plan_even(sizes)
    owners, left, starts = homes(sizes), sizes.copy(), sizes.cumsum() - sizes
    donors = iter(np.argsort(-sizes, kind="stable"))
    donor = next(donors)
    for empty in np.flatnonzero(sizes == 0):
        if left[donor] <= share:
            donor = next(donors)
        left[donor] -= share
        first = starts[donor] + left[donor]
        owners[first : first + share] = empty
    return owners
