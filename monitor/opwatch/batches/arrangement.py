"""Leads elements of a pass's tensors back to samples: to the model's input, then to the batch."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache, cached_property
from typing import Any

from torch import Tensor, nn

from opwatch import _torch
from opwatch.batches.axes import Axes, Fit, axes_of
from opwatch.batches.batch import Batch
from opwatch.batches.evidence import is_plain, on_host, shrunk
from opwatch.batches.inputs import CallInputs, Placement, in_field, shown_by_values
from opwatch.batches.samples import PACKING_KEYS, BatchRows, Held, Sample
from opwatch.tensors.tree import tensors_in

_MAX_INPUTS = 6
#: Later calls, as in generation, are known by their shapes alone. There is a count for the calls
#: that build a graph, and one for the rest.
_MAX_CALLS_WITH_VALUES = 8


class Permuted(IntEnum):
    """What the loop puts into another order after the model has got its input."""

    NOTHING = 0
    #: Data outside the model, either to match an input that was sorted too, or as in mixup.
    TARGETS = 1
    ROWS = 2


class Evidence:
    """What a pass keeps so that its samples can be named. Keeping it never waits for a GPU."""

    def __init__(self, permuted: Callable[[], Permuted] = lambda: Permuted.NOTHING) -> None:
        self.permuted = permuted
        self.calls: list[CallInputs] = []
        self._fields: dict[str, Held] | None = None
        self._counts = Counter[bool]()
        self._shapes: set[tuple[object, ...]] = set()

    def add_call(self, module: nn.Module | None, arguments: Any) -> CallInputs | None:
        builds_graph = _torch.builds_graph()
        self._counts[builds_graph] += 1
        keeps_values = self._counts[builds_graph] <= _MAX_CALLS_WITH_VALUES
        inputs: dict[str, Held] = {}
        for key, tensor in tensors_in(arguments):
            name = key.rpartition(".")[2]
            wanted = len(inputs) < _MAX_INPUTS or name in PACKING_KEYS
            if wanted and not tensor.is_nested and tensor.dim() and tensor.numel():
                # An activation is not kept alive.
                is_data = keeps_values and tensor.grad_fn is None and is_plain(tensor)
                inputs[key if name in inputs else name] = _held(tensor, is_data)
        if not inputs:
            return None
        call = CallInputs(inputs, builds_graph, None if module is None else weakref.ref(module))
        shape = builds_graph, call.first.shape[:1], call.first.shape[1:2] == (1,)
        if keeps_values or shape not in self._shapes:
            self.calls.append(call)
        if not keeps_values:
            self._shapes.add(shape)
        return call

    def fields(self, batch: Batch | None) -> dict[str, Held]:
        if self._fields is not None:
            return self._fields
        fields = {} if batch is None else batch.fields
        return {key: _held(each, True) for key, each in fields.items() if is_plain(each)}

    def copied(
        self, batch: Batch | None, copy: Callable[[Tensor], Tensor], calls: bool
    ) -> Evidence:
        """With a shrunk `copy` of each field, and with `calls` of each input too."""
        once, other = cache(lambda tensor: copy(shrunk(tensor))), Evidence(self.permuted)
        other._fields = _mapped(self.fields(batch), once)
        other.calls = [replace(c, inputs=_mapped(c.inputs, once)) for c in self.calls if calls]
        return other

    def shrink(self, batch: Batch | None) -> None:
        if self._fields is None:
            self._fields = _mapped(self.fields(batch), shrunk)
            self.calls = [replace(c, inputs=_mapped(c.inputs, shrunk)) for c in self.calls]


class Arrangement:
    """Reads the evidence, which waits for the GPU."""

    def __init__(
        self, evidence: Evidence, batch: Batch | None, size: int, probes: bool = True
    ) -> None:
        once = cache(on_host)  # A field of the batch is often an input of the model too.
        self._calls = [replace(c, inputs=_mapped(c.inputs, once)) for c in evidence.calls]
        fields = _mapped(evidence.fields(batch), once)
        self._sequence_first = any(call.has_sequence_first_layer for call in self._calls)
        self._permuted = evidence.permuted()
        self._has_batch = batch is not None and bool(fields or batch.size or batch.origin.draws)
        own = next((c for c in reversed(self._calls) if c.first.shape[0] == size), None)
        if own is not None and not self._has_batch:
            fields = own.inputs
        self._rows = BatchRows(batch, fields, size, probes)

    def all(self) -> list[Sample]:
        return [] if self._is_in_doubt else self._rows.all()

    @property
    def rows(self) -> BatchRows:
        return self._rows

    def reading_of(self, shape: tuple[int, ...]) -> tuple[Placement, Axes] | None:
        """Where a tensor of the training has the batch's rows, if all the evidence agrees."""
        size = self._rows.size
        if not size or self._is_permuted or self._is_in_doubt or self._casts_doubt(shape):
            return None
        readings = self._readings(shape, True, ())
        if not readings and len(shape) == 1 and self._comes_in_rounds(shape[0]):
            return Placement(0, range(shape[0])), Axes(Fit.ROWS, shape, 0)
        if len({(tuple(given.rows), axes.rows) for given, axes in readings}) != 1:
            return None
        return max(
            readings, key=lambda each: (each[0].offset is not None, each[1].tokens is not None)
        )

    def samples_at(
        self,
        shape: tuple[int, ...],
        elements: Sequence[range],
        field: str | None,
        trains: bool,
        related: Sequence[tuple[int, ...]],
    ) -> list[Sample | None] | None:
        if not self._rows.size or self._is_in_doubt or any(map(self._casts_doubt, related)):
            return [None] * len(elements)
        if field is not None and self._has_batch:
            known = field in self._rows.fields
            given = in_field(self._rows, field, self._sequence_first) if known else None
            if given is None:
                return None
            tokens = None if given.tokens is None else 1 - given.axis
            readings = [(given, Axes(Fit.ROWS, shape, given.axis, tokens))]
        elif self._is_permuted and field is None:
            return [None] * len(elements)
        elif not (readings := self._readings(shape, trains, related)):
            return None
        found = [[self._sample(*reading, each) for reading in readings] for each in elements]
        return list(map(_agreed, found))

    def _comes_in_rounds(self, count: int) -> bool:
        """Whether the model gets `count` samples several times over, as for a loss over pairs."""
        inputs = [each.rows for builds_graph, each in self._placements if builds_graph]
        if not inputs or count > self._rows.size or any(len(rows) % count for rows in inputs):
            return False
        rounds = (
            (at, {r for r in rows[at::count] if r is not None})
            for rows in inputs
            for at in range(count)
        )
        return all(known and self._rows.is_one_sample(list({at, *known})) for at, known in rounds)

    @cached_property
    def _is_permuted(self) -> bool:
        if self._permuted is Permuted.TARGETS:
            return not any(shown for call, shown in self._by_values if call.builds_graph)
        return self._permuted is Permuted.ROWS

    @cached_property
    def _by_values(self) -> list[tuple[CallInputs, list[Placement]]]:
        """Each call, with where its inputs have the batch's values."""
        return [(c, shown_by_values(self._rows, c, self._sequence_first)) for c in self._calls]

    @cached_property
    def _is_in_doubt(self) -> bool:
        """Nothing but the order of the axes counts the samples, and a layer has another order."""
        has_tokens = any(Placement.of(each, 0, ()).tokens for each in self._rows.fields.values())
        return self._sequence_first and has_tokens and not self._rows.is_counted

    def _casts_doubt(self, shape: Sequence[int]) -> bool:
        """Whether a tensor has lost the axis that was taken for the samples, and kept the next."""
        if self._rows.is_counted or not 0 < len(shape) < 3 or self._rows.size in shape[:2]:
            return False
        fields = self._rows.fields.values()
        return self._rows.size > 1 and any(
            Placement.of(f, 0, ()).tokens == shape[0] for f in fields
        )

    @cached_property
    def _placements(self) -> list[tuple[bool, Placement]]:
        """Of the inputs of each call, with whether it builds a graph."""
        rows, size = self._rows, self._rows.size
        found: list[tuple[bool, Placement]] = []
        for call, shown in self._by_values:
            found += [(call.builds_graph, each) for each in shown or [self._assumed(call, found)]]
        if not self._calls or (rows.ragged and any(None not in each.rows for _, each in found)):
            found.append((True, Placement(0, range(size))))  # such as a value for each graph
        return found

    def _assumed(self, call: CallInputs, earlier: list[tuple[bool, Placement]]) -> Placement:
        """For an input that is computed from the batch, which seldom changes the rows' order."""
        first, rows = call.first, self._rows
        count = first.shape[0]
        given_it = [c.module for c, shown in self._by_values if shown and c.builds_graph]
        if first.values is not None and call.module is not None and call.module in given_it:
            # The model that gets the batch also gets other data, such as a replay buffer's.
            return Placement.of(first, 0, [None] * count)
        for _, each in reversed(earlier) if first.values is None else ():
            if first.shape[each.axis :][:1] == (len(each.rows),) and None not in each.rows:
                return Placement.of(first, each.axis, each.rows)
        sources = [in_field(rows, key, self._sequence_first) for key in rows.fields]
        for source in filter(None, sources):
            if source.tokens is not None and first.shape[:2] == (source.tokens, len(source.rows)):
                if count != len(source.rows) or source.axis == 1:
                    return Placement.of(first, 1, source.rows)
                if self._sequence_first:
                    break
            if count == len(source.rows) and source.axis == 0:
                return Placement.of(first, 0, source.rows)
        # Lists of texts or images, which the loop itself has made into tensors.
        if not rows.fields and count == rows.size and not rows.origin.prompts:
            return Placement.of(first, 0, range(count))
        return Placement.of(first, 0, [None] * count)

    def _readings(
        self, shape: tuple[int, ...], trains: bool, related: Sequence[tuple[int, ...]]
    ) -> list[tuple[Placement, Axes]]:
        """The tensor may belong to any call whose input it fits as well as any other's."""
        has_rows = any(len(each.rows) > 1 for _, each in self._placements)
        fitting = [
            (builds_graph, each, axes)
            for builds_graph, each in self._placements
            if (axes := axes_of(shape, each, self._sequence_first)) is not None
            and not (has_rows and len(each.rows) == 1 and axes.fit is not Fit.ROWS_AND_TOKENS)
            and not (axes.fit is Fit.FLATTENED and self._is_swapped(each, axes, related))
        ]
        if trains and any(builds_graph for builds_graph, _ in self._placements):
            fitting = [each for each in fitting if each[0]]
        best = max((axes.fit for _, _, axes in fitting), default=None)
        return [(each, axes) for _, each, axes in fitting if axes.fit is best]

    def _is_swapped(self, given: Placement, axes: Axes, related: Sequence[tuple[int, ...]]) -> bool:
        """Whether the model has the rows on another axis than a flattened tensor was read with."""
        others = (axes_of(shape, given, self._sequence_first) for shape in related if shape[2:])
        return any(each and each.rows not in (None, axes.rows) for each in others)

    def _sample(self, given: Placement, axes: Axes, elements: range) -> Sample | None:
        low, high = axes.extent(axes.rows, elements)
        rows = set(given.rows[low : high + 1])
        if len(rows) != 1 or (row := rows.pop()) is None:
            return None
        tokens = None
        if axes.tokens is not None and given.offset is not None and given.tokens is not None:
            first, last = axes.extent(axes.tokens, elements)
            shift = given.tokens - axes.shape[axes.tokens]  # either end may have been left out
            tokens = first + given.offset, last + given.offset + shift
        return self._rows.at(row, tokens, given.rows.count(row) / len(given.rows))


def _agreed(options: list[Sample | None]) -> Sample | None:
    named = [each for each in options if each is not None]
    if len(named) < len(options) or len({(s.row, s.dataset_index) for s in named}) > 1:
        return None
    spanned = [each for each in named if each.span is not None]
    if len({each.span for each in spanned}) > 1:
        return named[0]._replace(span=None, text=None)
    return (spanned or named)[0]


def _held(tensor: Tensor, with_values: bool) -> Held:
    return Held(tuple(tensor.shape), tensor if with_values else None, tensor.is_floating_point())


def _mapped(held: Mapping[str, Held], change: Callable[[Tensor], Tensor]) -> dict[str, Held]:
    return {
        key: each if each.values is None else each._replace(values=change(each.values))
        for key, each in held.items()
    }
