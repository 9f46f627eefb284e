"""Which samples of a batch are dumped."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

Indices = NDArray[np.int64]


def by_hash(ids: Sequence[int | str], interval: int) -> Indices:
    """The rows whose id has an XXH64 that is a multiple of `interval`."""
    # An id that came from a file name may hold bytes that are not UTF-8.
    hashes = [xxh64_intdigest(str(i).encode(errors="surrogateescape")) for i in ids]
    return np.flatnonzero(np.array(hashes, np.uint64) % np.uint64(interval) == 0)


def at_random(size: int, interval: int, stream: tuple[int, ...]) -> Indices:
    """Each row with a chance of 1 in `interval`.

    Every batch of a run has a `stream` of its own, so that a rerun or resumed step chooses as it
    did before with no state to restore.
    """
    return np.flatnonzero(np.random.default_rng(stream).integers(interval, size=size) == 0)
