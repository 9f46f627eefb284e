"""Decides, for each kind of non-finite value in a tensor, whether it was born there or came in."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from opwatch_plugins.nan_check.rows import with_sighting
from opwatch_plugins.nan_check.values import (
    COMPUTED,
    MOVED,
    NAN,
    NEGINF,
    OUTSIDE,
    POSINF,
    REMOTE,
    UNSET,
    Grade,
    Origin,
    Trace,
    Value,
)

if TYPE_CHECKING:
    from opwatch.plugin import Place, Tally

MAX_HOPS = 12
MAX_BIRTHS = 1024
_KEPT_FIRST = 8


def likeliest(traces: Iterable[Trace | None]) -> Trace | None:
    return min(filter(None, traces), key=lambda trace: trace.rank, default=None)


class Flow:
    """Takes values in the order in which they were made."""

    def __init__(self) -> None:
        #: The sites of accidents that did no damage.
        self.familiar: set[tuple[object, ...]] = set()
        self.births: list[Origin] = []
        #: Those of the births that look like a new accident.
        self.accidents: list[Trace] = []
        #: The shapes of parameters, whose gradients have no row for each sample.
        self.weight_shapes: set[tuple[int, ...]] = set()
        self._kept_births = 0
        self._orders = itertools.count()
        self._last_accident: Trace | None = None

    def forget_repeats(self) -> None:
        """A mask is born anew in each pass, and a step or an evaluation may have any number."""
        if len(self.births) > self._kept_births + MAX_BIRTHS:
            self.births[:] = {(each.moment.step, each.site): each for each in self.births}.values()
            latest = self.accidents[-1].origin.moment if self.accidents else None
            self.accidents[:] = [each for each in self.accidents if each.origin.moment == latest]
            self._kept_births = len(self.births)

    def pass_on(self, value: Value) -> None:
        """An unscanned value may hold whatever its parents do."""
        known = [parent.traces for parent in value.parents if parent.traces]
        if not known:
            return
        traces = tuple(map(likeliest, zip(*known, strict=True)))
        if value.sort is COMPUTED:  # it may have turned an infinity into any kind
            turned = likeliest(t for t in traces[1:] if t and t.grade >= Grade.FAMILIAR)
            traces = tuple(likeliest([trace, turned]) for trace in traces)
        value.traces = traces

    def explain(self, value: Value, tally: Tally) -> None:
        order = next(self._orders)
        inherited = [
            (source, trace)
            for parent in value.parents
            for source, trace in enumerate(parent.traces)
            if trace and (source == NAN or parent is not value.divisor)
        ]
        traces: list[Trace | None] = [None] * 3
        pure, orders = True, set[int]()
        for kind in (kind for kind, count in enumerate(tally.counts) if count):
            carried = [
                (-moved.grade, source if value.rule.takes_masks else 0, moved.rank, moved)
                for source, trace in inherited
                if (moved := _carry(value, source, kind, trace))
            ]
            options = [each[-1] for each in sorted(carried, key=lambda each: each[:-1])]
            if not options or (options[0].grade < Grade.ACCIDENT and _grew(value, tally, kind)):
                options.insert(0, self._birth(value, tally, kind, order, inherited))
            traces[kind] = options[0]
            pure &= all(trace.pure for trace in options)
            orders.update(trace.origin.order for trace in options)
        pure &= len(orders) == 1
        if pure:
            traces = [t and with_sighting(t, value, tally, self.weight_shapes) for t in traces]
        value.traces = tuple(trace and _extended(trace, value, pure) for trace in traces)

    def _birth(
        self, value: Value, tally: Tally, kind: int, order: int, inherited: list[tuple[int, Trace]]
    ) -> Trace:
        last = self._last_accident
        if value.sort is UNSET and last and last.origin.moment.step == value.moment.step:
            return last  # a kernel that the bus cannot see has probably carried it here
        turned = likeliest(trace for source, trace in inherited if source != NAN)
        if value.rule.keeps_sign or value.rule.positive_domain:
            turned = None
        is_written = bool(value.written) and (value.sort is MOVED or kind != NAN)
        is_input = value.sort is OUTSIDE or (is_written and value.moment.before_model)
        origin = Origin(
            place=value.place,
            rule=value.rule,
            sort=value.sort,
            moment=value.moment,
            order=order,
            kind=kind,
            dtype=value.dtype,
            shape=value.shape,
            tally=tally,
            is_input=is_input,
            is_written=is_written or bool(value.written & 1),
            pole=_is_pole(value),
            turned=turned and turned.origin,
        )
        grade = _grade(origin, value, turned)
        if grade is Grade.ACCIDENT and origin.site in self.familiar:
            grade = Grade.FAMILIAR
        trace = Trace(origin, grade, ())
        if grade is Grade.ACCIDENT and value.sort is COMPUTED:
            self._last_accident = trace
        if grade is Grade.ACCIDENT:
            self.accidents.append(trace)
        origin.call = value.call
        self.births.append(origin)
        return trace


def _carry(value: Value, source: int, kind: int, trace: Trace) -> Trace | None:
    """`trace`, if a parent's value of the kind `source` accounts for one of `kind` here."""
    rule = value.rule
    if source == kind:
        return None if kind == NEGINF and rule.positive_domain else trace
    if source == NAN or value.sort in (MOVED, OUTSIDE) or rule.keeps_sign:
        return None
    if rule.positive_domain and (source, kind) != (NEGINF, NAN):
        return None
    if trace.grade >= Grade.FAMILIAR:
        return trace
    # What was taken for a mask has become something else.
    if kind != NAN and rule.flips_sign and trace.grade > Grade.WRITTEN:
        return trace
    if rule.takes_masks or trace.grade is Grade.WRITTEN:
        return None
    if trace.grade is Grade.GIVEN and rule.pointwise:
        return None
    return trace._replace(grade=Grade.ACCIDENT)


def _grew(value: Value, tally: Tally, kind: int) -> bool:
    """Whether an elementwise op gave more non-finite values than it can have been given."""
    if not value.rule.pointwise or value.sort is not COMPUTED:
        return False
    given = [(p.tally, p.shape.numel()) for p in value.parents if p.traces and p.suspect]
    known = [(each.counts, size) for each, size in given if each is not None]
    if len(known) < sum(bool(parent.traces) for parent in value.parents):
        return False
    size, slack = value.shape.numel(), 1 + 1e-9
    in_all = sum(tally.counts) / size > slack * sum(sum(counts) / n for counts, n in known)
    return in_all and tally.counts[kind] / size > slack * sum(c[kind] / n for c, n in known)


def _grade(origin: Origin, value: Value, turned: Trace | None) -> Grade:
    tally, kind = origin.tally, origin.kind
    if kind == NAN:
        return Grade.ACCIDENT
    like_mask = kind == NEGINF and not (tally.counts[NAN] or tally.counts[POSINF])
    if origin.is_written and (value.sort is MOVED or like_mask):
        return Grade.GIVEN if origin.is_input else Grade.WRITTEN
    if value.sort in (OUTSIDE, REMOTE, UNSET):
        if tally.among_zeros and value.sort is OUTSIDE:
            return Grade.GIVEN
        return Grade.LIKELY_MASK if like_mask else Grade.ACCIDENT
    if turned and value.rule.flips_sign and not _grew(value, tally, kind):
        return turned.grade
    logs_mask = value.pole and tally.among_zeros and tally.counts[NEGINF] < value.shape.numel()
    if like_mask and (value.sort is MOVED or logs_mask):
        return Grade.LIKELY_MASK
    if like_mask and not value.pole and (tally.among_zeros or value.rule.base == "add"):
        return Grade.FAMILIAR  # a finite mask often overflows, so any other accident comes first
    return Grade.ACCIDENT


def _is_pole(value: Value) -> bool | None:
    if value.zero_divisor is not None:
        return value.zero_divisor
    if value.pole and value.rule.divisor is not None and value.dtype is torch.float16:
        return None  # its range is so small that a quotient may just as well overflow
    return value.pole


def _extended(trace: Trace, value: Value, pure: bool) -> Trace:
    path, place = trace.path, value.place
    if place is not None and value.sort is not OUTSIDE and not (path and path[-1] is place):
        if len(path) > 3 and _are_near(path[-1], path[-2]):
            path = path[:-1]  # of the ops in one module, the first and the latest are enough
        if len(path) == MAX_HOPS:
            path = path[:_KEPT_FIRST] + path[_KEPT_FIRST + 1 :]
        path = (*path, place)
    return Trace(trace.origin, trace.grade, path, pure, trace.seen)


def _are_near(one: Place, other: Place) -> bool:
    return one.module == other.module and one.phase == other.phase
