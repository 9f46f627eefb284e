"""The flow of non-finite values. Nothing here holds a tensor, except in a rerun."""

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


@dataclass(eq=False, kw_only=True)
class Value:
    """The contents of a storage that may be non-finite. It is built from a row of the tape."""

    place: Place | None
    rule: OpRule
    sort: str
    moment: Moment
    dtype: torch.dtype
    shape: torch.Size
    #: None if it was not scanned.
    tally: Tally | None
    #: It was expected to be non-finite, so an op that read a part of it scanned that part.
    suspect: bool
    #: Those of the op's inputs that may be non-finite. They are dropped once it has its traces.
    parents: list[Value]
    #: A bit for each kind among the op's scalar arguments.
    written: int
    #: The op has a finite argument for which its result is not.
    pole: bool
    #: The parent that the op divides by.
    divisor: Value | None
    #: Whether the divisor held a zero, which tells that from a float16 overflow. None if unknown.
    zero_divisor: bool | None
    call: OpCall | None
    #: For each kind, the likeliest way that it got here.
    traces: tuple[Trace | None, ...] = ()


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

    @property
    def site(self) -> tuple[object, ...]:
        """The same for the same birth in another step."""
        where = self.place
        at = () if where is None else (where.name, where.phase, where.module, where.source)
        return self.kind, self.is_input, *at


class Sighting(NamedTuple):
    """A tensor on a value's path, which may show the samples that are bad."""

    shape: tuple[int, ...]
    tally: Tally
    #: The value has not spread from one token to another.
    by_token: bool
    #: It is no tensor of a model call that runs without gradients.
    trains: bool


class Trace(NamedTuple):
    origin: Origin
    grade: Grade
    path: tuple[Place, ...]
    #: No value of another origin has mixed with it.
    pure: bool = True
    seen: tuple[Sighting, ...] = ()

    @property
    def rank(self) -> tuple[int, int, bool]:
        """The lowest is the likeliest culprit."""
        origin = self.origin
        # Inside one matrix product or reduction, an overflow comes before the NaN that it causes.
        return -self.grade, origin.order, (origin.kind == NAN) != origin.rule.pointwise
