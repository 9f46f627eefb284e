"""Reads the bad samples off the tensors that a non-finite value passes through.

A sample is guilty if it is bad in all of them. Those that join later have caught it from another,
and those that drop out held a value that the model masks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opwatch_plugins.nan_check.values import COMPUTED, Sighting, Trace, Value

if TYPE_CHECKING:
    from opwatch.plugin import Pass, Sample, Tally

MAX_SIGHTINGS = 24


def with_sighting(
    trace: Trace, value: Value, tally: Tally, weight_shapes: set[tuple[int, ...]]
) -> Trace:
    """`trace` has reached `value`, which holds non-finite values of no other origin."""
    origin, place, shape = trace.origin, value.place, tuple(value.shape)
    at_birth = tally is origin.tally
    same_phase = place is not None and (origin.place is None or origin.place.phase == place.phase)
    in_model = (
        origin.moment.pass_number == value.moment.pass_number and not value.moment.before_model
    )
    if len(trace.seen) == MAX_SIGHTINGS or not (in_model and (at_birth or same_phase)):
        return trace
    if "chunk_cat" in value.rule.base or any("chunk_cat" in hop.name for hop in trace.path):
        return trace  # FSDP's buffers have a row for each rank
    if shape in weight_shapes or shape[::-1] in weight_shapes:
        # It may be a weight, its gradient or a statistic whose size only happens to fit.
        rule = value.rule
        forward = place is not None and place.phase == "forward" and not rule.casts
        activation = forward or (rule.pointwise and place is origin.place)
        statistic = len(shape) == 1 and "batch_norm" in rule.base
        if statistic or not (activation and value.sort is COMPUTED):
            return trace
    # Attention meets each token with those of other documents before it masks them.
    attends = "bmm" in value.rule.base or (value.rule.takes_masks and len(shape) > 3)
    by_token = at_birth and not attends
    for last in trace.seen[-1:]:
        if last.shape == shape and sum(tally.counts) < sum(last.tally.counts):
            masked = last._replace(tally=tally)  # what is left once some values are masked out
            if last.tally.samples == tally.samples and set(tally.rows) <= set(last.tally.rows):
                return trace._replace(seen=(*trace.seen[:-1], masked))
        elif last.shape[:2] == shape[:2] and last.tally.rows == tally.rows:
            return trace
    trains = place is None or place.phase != "forward" or place.module is None
    return trace._replace(seen=(*trace.seen, Sighting(shape, tally, by_token, trains)))


def samples_on_path(of_pass: Pass, trace: Trace) -> list[Sample]:
    """Empty if they cannot be told."""
    origin, seen = trace.origin, trace.seen
    if (
        not (seen or trace.path or origin.moment.before_model)
        and origin.tally.kinds.bit_count() == 1
    ):
        seen = (Sighting(tuple(origin.shape), origin.tally, False, False),)
    return _guilty(of_pass, seen, origin.kind)


def samples_in(
    of_pass: Pass, shape: Sequence[int], tally: Tally, field: str | None = None
) -> list[Sample]:
    """The bad ones of one tensor, which may be the pass's `field`."""
    kind = next(kind for kind, count in enumerate(tally.counts) if count)
    return _guilty(of_pass, [Sighting(tuple(shape), tally, field is not None, True)], kind, field)


def _guilty(
    of_pass: Pass, seen: Sequence[Sighting], kind: int, field: str | None = None
) -> list[Sample]:
    guilty: list[Sample] | None = None
    shapes = [each.shape for each in seen]
    for each in seen:
        shape, tally = each.shape, each.tally
        part = math.prod(shape) // max(tally.samples, 1)
        parts = [range(row * part, (row + 1) * part) for row in tally.rows]
        elements = [range(at, at + 1) for at, _ in tally.first]
        found = of_pass.samples_at(
            shape, [*elements, *parts], field=field, trains=each.trains, related=shapes
        )
        if found is None:
            continue
        by_element, by_part = found[: len(elements)], found[len(elements) :]
        has_all = sum(tally.counts) == len(elements)
        if guilty is None:
            if has_all and tally.counts[kind]:  # another kind may be a mask
                pairs = zip(by_element, tally.first, strict=True)
                by_element, by_part = [sample for sample, (_, k) in pairs if k == kind], []
            guilty = _first_named(each, _distinct(by_element), _distinct(by_part), has_all)
        elif bad := _distinct(by_part) or (has_all and _distinct(by_element)):
            keys = set(map(_key, bad))
            guilty = [sample for sample in guilty if _key(sample) in keys]
    return guilty or []


def _first_named(
    sighting: Sighting, by_element: list[Sample], by_part: list[Sample], has_all: bool
) -> list[Sample]:
    """A scan gives every bad part of a tensor, but only its first few bad elements."""
    keys = set(map(_key, by_element))
    named = [*by_element, *(each for each in by_part if _key(each) not in keys)]
    room = sum(each.share for each in named) * math.prod(sighting.shape)
    explains_all = has_all or sum(sighting.tally.counts) <= round(room)
    if by_element and explains_all and (sighting.by_token or not any(e.span for e in named)):
        return sorted(named, key=lambda each: each.row or 0)
    return by_part


def _distinct(samples: Sequence[Sample | None]) -> list[Sample]:
    """Empty unless all are known."""
    return [] if None in samples else list(dict.fromkeys(filter(None, samples)))


def _key(sample: Sample) -> tuple[object, ...]:
    return sample.row, sample.dataset_index, sample.id
