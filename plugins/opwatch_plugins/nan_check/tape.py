"""All that is kept of a healthy op: a tag on each output's storage, and a row on the tape."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from weakref import ref

import torch

from opwatch_plugins.nan_check.rules import OpRule
from opwatch_plugins.nan_check.values import Moment, Trace, Value

if TYPE_CHECKING:
    from opwatch.plugin import OpCall, Place, Tally


class Tag:
    """Stands for the contents of a storage after one op, or as one op found them.

    Its parents are on the tape alone, so a storage that lives long keeps no history alive.
    """

    place: Place | None = None
    #: The last generation of the ledger in which the storage is trusted to hold this.
    valid_until = -1
    #: The same, or -1 if the tag is `suspect` or `unknown`. Up to then, an op need not look.
    clear_until = -1
    #: It is, or may well be, non-finite, so even copies and parts of it are scanned.
    suspect = False
    #: The sort of the storage's unscanned part, if it has one. A reader then scans what it reads.
    unknown: str | None = None
    #: If it is the scan of a part of a storage, the tag of the whole.
    part_of: ref[Tag] | None = None
    tally: Tally | None = None
    #: Set when the tape is settled, and only if the contents may be non-finite.
    value: Value | None = None

    @property
    def traces(self) -> tuple[Trace | None, ...]:
        return () if self.value is None else self.value.traces

    def mark_suspect(self) -> None:
        self.suspect, self.clear_until = True, -1

    def mark_unknown(self, sort: str) -> None:
        self.unknown, self.clear_until = sort, -1

    def extend(self, generation: int) -> None:
        self.valid_until = generation
        if self.clear_until >= 0:
            self.clear_until = generation


#: For a storage without a tag. It is never changed.
NO_TAG = Tag()


class Details(NamedTuple):
    """What few ops have to record. `Value` explains the fields."""

    scanned: bool = True
    written: int = 0
    pole: bool = False
    divisor: Tag | None = None
    probe: Tag | None = None
    call: OpCall | None = None


SCANNED, UNSCANNED = Details(), Details(scanned=False)

#: A tag, its parents and its sort, then the op's rule and moment and the tensor's dtype and shape.
#: A plain tuple, since each op makes one.
Row = tuple[Tag, list[Tag], str, OpRule, Moment, torch.dtype, torch.Size, Details]


def matters(row: Row) -> bool:
    """Whether the row's tensor is non-finite, may be so, or is a quotient of one that is."""
    tag, parents, *_, details = row
    if tag.tally is not None or (details.divisor is not None and details.divisor.value):
        return True
    return not details.scanned and any(parent.value for parent in parents)


def value_of(row: Row) -> Value:
    tag, parents, sort, rule, moment, dtype, shape, details = row
    return Value(
        place=tag.place,
        rule=rule,
        sort=sort,
        moment=moment,
        dtype=dtype,
        shape=shape,
        tally=tag.tally,
        suspect=tag.suspect,
        parents=[parent.value for parent in parents if parent.value],
        written=details.written,
        pole=details.pole,
        divisor=None if details.divisor is None else details.divisor.value,
        zero_divisor=None if details.probe is None else details.probe.tally is not None,
        call=details.call,
    )
