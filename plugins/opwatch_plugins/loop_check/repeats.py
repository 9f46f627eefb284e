"""Samples that come again far more than epochs or sampling with replacement explain."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from opwatch.plugin import Batch, LossGraph, ModelCall, tensors_in
from opwatch_plugins.loop_check.graph import has_terms_for
from opwatch_plugins.loop_check.probes import values_of
from opwatch_plugins.loop_check.ranks import Exchange, peers_of
from opwatch_plugins.loop_check.rows import MAX_ROWS, row_hashes
from opwatch_plugins.loop_check.run import Check, Run

_BATCHES = 64  # the first that are trained on
_JUDGED_AT = (16, 32, _BATCHES)
_ACROSS_RANKS = 4
_NAMED = 16


@dataclass
class _Seen:
    step: int
    #: Counts the passes over loaders. None if the rows are a model's arguments.
    stream: int | None
    ids: list[int | str] | None
    indices: list[int] | None
    #: It is a small part of a tensor or a data set.
    is_part: bool
    rows: Sequence[Hashable] = ()

    def names(self, rows: Sequence[int]) -> dict[str, Any]:
        for named_by, labels in ("id", self.ids), ("index", self.indices):
            if labels is not None and len(labels) >= len(self.rows):
                return {"named_by": named_by, "samples": [labels[row] for row in rows[:_NAMED]]}
        return {"named_by": "row", "samples": list(rows[:_NAMED])}


class Repeats(Check):
    kinds = ("repeated_samples",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seen: list[_Seen] = []
        self._count = self._streams = self._calls_without_gradients = 0
        self._candidate: tuple[_Seen, Tensor] | None = None  # until a backward shows that it trains
        self._has_batches = False
        #: The first axis may be time, along which windows overlap on purpose.
        self._may_be_time = False
        self._last_tensors: list[weakref.ref[Tensor]] = []
        self._source: str | None = None
        self._exchange: Exchange | None = None

    def is_resting(self) -> bool:
        return self._count >= _BATCHES and not (self._exchange and self._exchange.is_waiting)

    def wrap_batches(self, batches: Iterator[Batch], training: bool | None) -> None:
        self._streams += 1

    def on_batch(self, batch: Batch) -> None:
        if self._count >= _BATCHES or not self.context.training or batch.borrowed:
            return
        size = None if batch.layout.ragged else batch.size
        fields = [each for each in batch.fields.values() if isinstance(each, Tensor)]
        fields = [each for each in fields if not each.is_nested and each.shape[:1] == (size,)]
        dataset, indices = batch.drawn or (None, None)
        is_part = isinstance(dataset, Sized) and len(dataset) >= 4 * len(indices or ())
        label = batch.fields.get(batch.layout.sample_id or "\0")
        ids = None if label is None or getattr(label, "is_cuda", False) else batch.ids
        if (hashes := row_hashes(fields)) is not None:
            is_part |= indices is None and self._is_new_slice(fields)
            seen = _Seen(self.context.step, self._streams, ids, indices, is_part)
            self._candidate, self._has_batches = (seen, hashes), True

    def before_forward(self, call: ModelCall) -> None:
        if self._count >= _BATCHES:
            return
        if not torch.is_grad_enabled():
            self._calls_without_gradients += 1
            return
        given = [t for _, t in tensors_in(call.arguments) if t.dim() and not t.is_nested]
        if given and not self._count:
            self._may_be_time |= _may_be_sequence(given[0], call.module)
        if self._candidate is None and not self._has_batches:
            given = [each for each in given if len(each) == len(given[0])]
            if (hashes := row_hashes(given)) is not None:
                is_part = self._is_new_slice(given)
                self._candidate = _Seen(self.context.step, None, None, None, is_part), hashes

    def _is_new_slice(self, tensors: list[Tensor]) -> bool:
        """A loop that slices at each step means to move on. A subset is sliced once, and kept."""
        last, self._last_tensors = self._last_tensors, list(map(weakref.ref, tensors))
        return any(_is_small_view(t) and all(t is not ref() for ref in last) for t in tensors)

    def before_backward(self, graph: LossGraph) -> None:
        if self._exchange is not None and self._exchange.is_waiting:
            self._exchange.poll()
        if self._candidate is None:
            return
        (seen, hashes), self._candidate = self._candidate, None
        if not self._count:
            self._source = self.context.source()
            self._may_be_time |= len(hashes) < MAX_ROWS and not has_terms_for(graph, len(hashes))
            if peers := peers_of(self.context):
                self._exchange = Exchange(self.context, peers, "samples", self._compare_ranks)
        self._count += 1
        self.read_later([hashes], partial(self._add, seen))

    def _add(self, seen: _Seen, read: list[Tensor]) -> None:
        seen.rows = read[0].tolist()
        self._seen.append(seen)
        if len(self._seen) == _ACROSS_RANKS and self._exchange is not None:
            self._exchange.send(0, [each.rows[:64] for each in self._seen])
        if len(self._seen) in _JUDGED_AT:
            self._judge()
        if len(self._seen) == _BATCHES:
            del self._seen[_ACROSS_RANKS:]

    def finish(self) -> None:
        if len(self._seen) >= 8:
            self._judge()
        elif self._count < _BATCHES and len({each.stream for each in self._seen}) == 1:
            self._judge_stream(self._seen)
        if self._exchange is not None:
            self._exchange.finish()

    def _judge(self) -> None:
        seen = self._seen
        if all(each.rows == seen[0].rows for each in seen):
            self._report(
                seen[1],
                range(len(seen[1].rows)),
                f"each of the first {len(seen)} batches has the same samples",
                "Move the slice or the iterator on at each step, and use __getitem__'s index.",
                meant=not all(each.is_part for each in seen),
            )
        elif shift := _shift([each.rows for each in seen]):
            size = len(seen[1].rows)
            is_window = self._may_be_time and len(seen[1].indices or ()) != size
            self._report(
                seen[1],
                range(size - shift),
                f"each batch has {size - shift} of the {size} samples of the one before",
                "Slice with data[i * size : (i + 1) * size], or step the range by the batch size.",
                meant=is_window or (seen[0].stream is None and not seen[0].is_part),
            )
        else:
            stream = Counter(each.stream for each in seen).most_common(1)[0][0]
            self._judge_stream([each for each in seen if each.stream == stream])

    def _judge_stream(self, seen: list[_Seen]) -> None:
        rows: list[Sequence[Hashable]] = [each.rows for each in seen]
        if seen[0].stream is None or len(seen) < 4:
            return  # without a loader, this is how loops take several steps on one batch
        if not comes_again_at_once(rows):
            # Each worker may have augmented its copy differently.
            rows = [
                [(tuple(each.ids), row) for row in range(len(each.ids))]
                for each in seen
                if each.ids
            ]
            if (
                len(rows) < len(seen)
                or len(set(seen[0].ids or ())) < 2
                or not comes_again_at_once(rows)
            ):
                return
        indices = [each.indices or () for each in seen]
        if all(indices) and comes_again_at_once(indices):
            return  # the sampler asks for them again
        earlier: set[Hashable] = set()
        for batch, own in zip(seen, rows, strict=True):
            if again := [at for at, row in enumerate(own) if row in earlier]:
                times = sum(map(len, rows)) / len({row for each in rows for row in each})
                self._report(
                    batch,
                    again,
                    f"within one pass over the loader, each sample comes {times:.1f} times in "
                    "close succession, as when every worker reads the whole stream",
                    "Split an IterableDataset by torch.utils.data.get_worker_info(), and seed each "
                    "worker differently.",
                    # Rollouts are trained on several times.
                    meant=self._calls_without_gradients >= len(self._seen) / 16 and times > 2.5,
                )
                return
            earlier.update(own)

    def _compare_ranks(self, _: int, notes: dict[int, list[list[int]]]) -> None:
        """Ranks that draw from the same few values, as in a toy task, do not agree row by row."""
        by_rows: dict[str, list[int]] = {}
        for rank, batches in notes.items():
            if len({row for batch in batches for row in batch}) >= 4:
                by_rows.setdefault(str(batches), []).append(rank)
        if (ranks := max(by_rows.values(), key=len, default=[]))[1:]:
            first, has_it = self._seen[0], self.context.rank in ranks
            # Under an engine, some ranks may split each layer or each sequence between them.
            engine = self.context.engine if self.context.data_group is None else None
            may_share = engine == "DeepSpeed" or (engine is not None and len(ranks) < len(notes))
            self.report(
                "repeated_samples",
                f"{len(ranks)} of {len(notes)} data-parallel ranks train on the same samples at "
                "each step",
                "Use a DistributedSampler, or split the data by rank.",
                cause="ranks",
                # A loop that measures its speed makes up one batch and keeps it.
                meant=may_share or all(each.rows == first.rows for each in self._seen),
                step=first.step,
                source=self._source,
                evidence={"ranks": ranks[:64], "batches": _ACROSS_RANKS},
                **(first.names(range(len(first.rows))) if has_it else {}),
            )

    def _report(
        self, at: _Seen, rows: Sequence[int], message: str, advice: str, meant: bool
    ) -> None:
        every = [row for each in self._seen for row in each.rows]
        self.report(
            "repeated_samples",
            message,
            advice,
            meant=meant,
            step=at.step,
            source=self._source,
            evidence={"batches": len(self._seen), "rows": len(every), "distinct": len(set(every))},
            **at.names(rows),
        )


class StaleInput(Check):
    """The loader moves on, and the model gets the same tensors, which look like one of its batches.

    A whole graph beside batches of its nodes has another shape, and a buffer gets other values.
    """

    kinds = Repeats.kinds

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_done = False
        self._given: list[weakref.ref[Tensor]] = []
        self._batch: weakref.ref[Tensor] | None = None
        #: For each batch after the first, the hashes of its rows and of those that the model got.
        self._hashes: list[Tensor] = []
        self._step = 0

    def is_resting(self) -> bool:
        return self._is_done

    def before_forward(self, call: ModelCall) -> None:
        if self._is_done or not (torch.is_grad_enabled() and self.context.training):
            return
        batch, self._is_done = self.context.batch, True
        given = [t for _, t in tensors_in(call.arguments)]
        if batch is None or not given or any(t.requires_grad or t.is_nested for t in given):
            return
        if not self._given:
            self._given, self._step = list(map(weakref.ref, given)), self.context.step
        if list(map(id, given)) != [id(ref()) for ref in self._given]:
            return
        fields = (f for f in batch.fields.values() if isinstance(f, Tensor) and not f.is_nested)
        like = (f for f in fields if f.dim() and f.shape[1:] == given[0].shape[1:])
        field = next((f for f in like if f.dtype == given[0].dtype), None)
        if field is None or (self._batch is None and field.shape != given[0].shape):
            return
        if self._batch is not None and self._batch() is not field:
            pair = row_hashes([field]), row_hashes(given[:1])
            if pair[0] is None or pair[1] is None:
                return
            self._hashes += pair[0], pair[1]
        self._batch = weakref.ref(field)
        self._is_done = len(self._hashes) == 2 * _JUDGED_AT[0]
        if self._is_done:
            self.read_later(self._hashes, partial(self._judge, self.context.source()))

    def _judge(self, source: str | None, read: list[Tensor]) -> None:
        rows = [tuple(each.tolist()) for each in read]
        loaded, given = set(rows[::2]), set(rows[1::2])
        if len(given) == 1 and len(set(rows[1])) > 1 and len(loaded) > 2:
            self.report(
                "repeated_samples",
                f"the loader has given {len(loaded)} different batches, and the model has got the "
                "same samples each time",
                "Pass the model the loop's own variables, and not those of an earlier batch.",
                cause="stale",
                step=self._step,
                source=source,
                evidence={"batches": len(rows) // 2, "rows": len(rows[1])},
            )


def _is_small_view(tensor: Tensor) -> bool:
    values = values_of(tensor)
    is_plain = type(tensor) is Tensor and values.is_contiguous()
    return is_plain and values.untyped_storage().nbytes() >= 4 * values.nbytes > 0


def _may_be_sequence(given: Tensor, model: nn.Module) -> bool:
    """Whether the model may take its first axis for time: it is time-major, or has no batch."""
    layers = (e for e in model.modules() if isinstance(e, nn.Conv1d) or hasattr(e, "batch_first"))
    is_single = given.dim() == 2 and given.is_floating_point()
    return given.dim() == 1 or any(is_single or not getattr(e, "batch_first", True) for e in layers)


def _shift(batches: Sequence[Sequence[Hashable]]) -> int | None:
    """By how few rows nearly each batch has moved on from the one before, if it has."""
    size = len(batches[0])
    if len(set(batches[0])) < max(size / 2, 2):
        return None
    for shift in range(1, max(size // 4, 1) + 1):
        moved = sum(one[shift:] == other[: size - shift] for one, other in pairwise(batches))
        if moved >= 0.7 * len(batches):
            return shift
    return None


def comes_again_at_once(batches: Sequence[Sequence[Hashable]]) -> bool:
    """Whether nearly every sample comes again and is then gone, while new ones keep coming.

    With epochs, or with replacement, samples come again only as the new ones run out.
    """
    first: dict[Hashable, int] = {}
    last: dict[Hashable, int] = {}
    for at, batch in enumerate(batches):
        for row in batch:
            first.setdefault(row, at)
            last[row] = at
    half = len(batches) // 2
    early = [row for row, at in first.items() if at < half]
    if len(early) < 12 or len(first) - len(early) < 0.6 * len(early):
        return False
    returning = sum(last[row] > first[row] for row in early)
    lingering = sum(last[row] - first[row] >= half for row in early)
    return returning >= 0.85 * len(early) and lingering <= 0.1 * len(early)
