"""The result of a scan."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

#: The kinds of non-finite value, by their position in `Tally.counts`.
KINDS = ("nan", "inf", "-inf")
# The words of nonfinite.cu's `Slot`, which starts with the three counts.
MIXED, FIRST_LOWEST, FIRST_ROW, ROW_WORDS = 3, 4, 7, 16
SLOT_WORDS = FIRST_ROW + ROW_WORDS


class Tally(NamedTuple):
    """The non-finite values of a tensor that has some."""

    #: The numbers of NaN, +inf and -inf. A complex element counts once.
    counts: tuple[int, int, int]
    #: The lowest three row-major indices, each with its kind's position in `counts`.
    first: tuple[tuple[int, int], ...]
    #: The number of equal parts into which the first dimension was cut, or 0.
    samples: int
    #: The parts that hold a bad value. Of more than 1,024 parts, a GPU lists at most 16.
    rows: tuple[int, ...]
    #: Whether the finite values around the bad ones are all zero, as in a mask.
    among_zeros: bool

    @property
    def kinds(self) -> int:
        """Has bit 0 set for NaN, bit 1 for +inf and bit 2 for -inf."""
        return sum(1 << kind for kind, count in enumerate(self.counts) if count)

    @classmethod
    def from_slot(cls, words: list[int], samples: int) -> Tally:
        keys = [~word for word in words[FIRST_LOWEST:FIRST_ROW] if word]
        if samples > 64 * ROW_WORDS:
            rows = tuple(sorted(word - 1 for word in words[FIRST_ROW:] if word))
        else:
            rows = _marked_in(*words[FIRST_ROW:])
        first = tuple((key >> 2, key & 3) for key in keys)
        counts = words[0], words[1], words[2]
        return cls(counts, first, samples if rows else 0, rows, not words[MIXED])


@lru_cache(maxsize=64)  # once a value has spread, every op has the same rows
def _marked_in(*bitmap: int) -> tuple[int, ...]:
    marked = [(at, word) for at, word in enumerate(bitmap) if word]
    return tuple(64 * at + bit for at, word in marked for bit in range(64) if word >> bit & 1)
