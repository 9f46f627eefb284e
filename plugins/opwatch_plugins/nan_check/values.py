"""The data flow of a step. Nothing here holds a tensor, except in a rerun."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import torch

from opwatch_plugins.nan_check.rules import OpRule

if TYPE_CHECKING:
    from opwatch.plugin import OpCall, Place, Tally

NAN, POSINF, NEGINF = range(3)

# How a value came to be.
COMPUTED = "computed"
MOVED = "moved"  # copied or picked from its parents
OUTSIDE = "outside"  # no op was seen to make it
UNSET = "unset"  # uninitialised memory
REMOTE = "remote"  # filled in by a collective
UNCHECKED = "unchecked"  # made by an op that the config leaves out


class Moment(NamedTuple):
    step: int
    pass_number: int
    samples: int  # 0 until the model is called
    before_model: bool


class Value:
    """The contents of a storage after one op, or as one op found them."""

    sort = COMPUTED
    scanned = True
    #: Some of the storage was never scanned, so an op that reads it has to scan its part.
    partly_known = False
    #: It is, or may well be, non-finite, so even copies and parts of it are scanned.
    suspect = False
    #: A bit for each kind among the op's scalar arguments.
    written = 0
    #: The op has a finite argument for which its result is not.
    pole = False
    tally: Tally | None = None
    #: For each kind, the likeliest way that it got here.
    traces: tuple[Trace | None, ...] = ()
    divisor: Value | None = None
    #: Zero over the divisor, which tells a float16 overflow from a division by zero.
    probe: Value | None = None
    call: OpCall | None = None

    def __init__(
        self,
        place: Place | None,
        rule: OpRule,
        parents: list[Value],
        moment: Moment,
        valid_until: int,
        tensor: torch.Tensor,
    ) -> None:
        self.place, self.rule, self.parents, self.moment = place, rule, parents, moment
        #: The last generation of the ledger in which the storage is trusted to hold this.
        self.valid_until = valid_until
        self.dtype, self.shape = tensor.dtype, tensor.shape


class Grade(IntEnum):
    """How much a non-finite value looks like an accident."""

    WRITTEN = 0  # an infinity that the model's code spells out
    GIVEN = 1  # infinities among zeros, or spelt out, that the model is handed
    LIKELY_MASK = 2  # -inf that came with the data, or is the log of zeros and ones
    FAMILIAR = 3  # an accident that has happened before, in a healthy step
    ACCIDENT = 4


@dataclass(eq=False)
class Origin:
    """A birth: the op, or the input, in which a non-finite value first appeared."""

    place: Place | None  # of an input, the op that first read it
    rule: OpRule
    sort: str
    moment: Moment
    order: int
    kind: int
    dtype: torch.dtype
    shape: torch.Size
    tally: Tally
    is_input: bool
    is_written: bool
    #: Whether it is a pole, as against an overflow. None if that cannot be told.
    pole: bool | None
    #: The deliberate infinity that this op turned into something else.
    turned: Origin | None
    call: OpCall | str | None = None
    #: The samples that went bad first, and whether a tensor with a row for each showed them.
    rows: tuple[int, ...] = ()
    rows_exact: bool = False
    #: A tensor had the samples in its second dimension, so flattened ones say nothing.
    sequence_first: bool = False

    @property
    def site(self) -> tuple[object, ...]:
        """The same for the same birth in another step."""
        where = self.place
        at = () if where is None else (where.name, where.phase, where.module, where.source)
        return self.kind, self.is_input, *at


class Trace(NamedTuple):
    origin: Origin
    grade: Grade
    path: tuple[Place, ...]
    #: No value of another origin has mixed with it.
    pure: bool = True

    @property
    def rank(self) -> tuple[int, int, bool]:
        """The lowest is the likeliest culprit."""
        origin = self.origin
        # Inside one matrix product or reduction, an overflow comes before the NaN that it causes.
        return -self.grade, origin.order, (origin.kind == NAN) != origin.rule.pointwise
