"""Collect the fields of each batch as they appear, and turn them into records."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from operator import itemgetter
from weakref import WeakKeyDictionary

import numpy as np
import torch

from opwatch import OpwatchError
from opwatch.plugin import Batch, Context, Readout, Rows, Selected, Step
from opwatch_plugins.dump import sampling
from opwatch_plugins.dump.columns import Column, capture, describe, split
from opwatch_plugins.dump.config import DumpConfig
from opwatch_plugins.dump.gaps import Gaps
from opwatch_plugins.dump.gather import Copier
from opwatch_plugins.dump.records import Samples

_NO_SAMPLES = ("param", "param_grad", "buffer", "loss")
_NO_BATCH = Batch(None)

Key = tuple[str, str]  # a field's name, and the name of one tensor that it selects


class _Misfit(OpwatchError):
    """A value does not divide into the samples of its batch."""


@dataclass
class _Doubt:
    """A field that has never fit has too few rows. The loop may be taking the batch in parts."""

    problem: str
    wholes: set[int]  # the numbers of rows that would fit
    rows: list[int] = field(default_factory=list)  # at each call

    def is_explained(self) -> bool:
        """Whether the last calls add up to the batch. Earlier ones may have run out of memory."""
        return not self.wholes.isdisjoint(accumulate(reversed(self.rows)))


@dataclass
class _Group:
    """What has been seen of one batch. It does not keep the batch alive."""

    number: int
    training: bool
    size: int
    rows: sampling.Indices
    ids: list[str] | None
    contents: list[str] | None
    loss_scale: Readout | None = None
    # (field, selected name) -> each call's place in order, and its columns by suffix
    seen: dict[Key, list[tuple[int, dict[str, Column]]]] = field(default_factory=dict)
    #: These failed at some call, so rows that happened to fit at another may be other samples'.
    refused: set[Key] = field(default_factory=set)
    doubts: dict[Key, _Doubt] = field(default_factory=dict)


class Fields:
    def __init__(self, config: DumpConfig, context: Context, copier: Copier, gaps: Gaps) -> None:
        self._config, self._context, self._copier, self._gaps = config, context, copier, gaps
        self.step: Step | None = None
        self.without_ids = 0  # batches that `hash` could not look at
        self._groups: list[_Group] = []
        self._by_batch: WeakKeyDictionary[Batch, _Group] = WeakKeyDictionary()
        self._by_call: dict[tuple[bool, int], _Group] = {}  # where no batch tells the size
        self._batches = {True: 0, False: 0}  # of training and of evaluation, in this step
        self._refused_calls = {True: set[Key](), False: set[Key]()}  # shared by those groups
        self._has_fit: set[Key] = set()
        self._given_up: set[Key] = set()
        self._names: dict[Key, str] = {}
        self._columns: dict[str, list[str]] = {name: [] for name in config.fields}
        # Backward runs on a thread for each GPU, and a signal handler may take a checkpoint.
        self._lock = threading.RLock()

    def see(self, name: str, selected: Selected) -> None:
        batch, key = selected.batch or _NO_BATCH, (name, selected.name)
        if batch.borrowed or not (selected.training or self._config.evaluation):
            return
        with self._lock:
            group = self._by_batch.get(batch)
            try:
                if group is None and batch.size is not None:
                    group = self._by_batch[batch] = self._open(batch, batch.size, selected.training)
                # Splitting may wait for offsets on a GPU, so an empty choice is spared it.
                unchosen = group is not None and not len(group.rows) and key in self._has_fit
                if not (unchosen or key in self._given_up):
                    self._capture(key, selected, batch, group)
                    self._has_fit.add(key)
            except Exception as error:
                self._refuse(key, selected, batch, group, error)

    def _refuse(
        self, key: Key, selected: Selected, batch: Batch, group: _Group | None, error: Exception
    ) -> None:
        value = selected.value
        problem = (
            f"the field {key[0]!r} ({selected.name}, {describe(value)}) "
            f"cannot be dumped by sample: {error}"
        )
        never_fit = isinstance(error, _Misfit) and key not in self._has_fit
        rows = value.size(0) if isinstance(value, torch.Tensor) and value.dim() else 0
        if never_fit and group is not None and 0 < rows < max(wholes := _wholes(batch, group)):
            group.doubts.setdefault(key, _Doubt(problem, wholes)).rows.append(rows)
        elif never_fit:
            self._give_up(key, problem, first_batch=self._batches[selected.training] <= 1)
        elif key not in self._has_fit and self._batches[selected.training] <= 1:
            self._gaps.raise_if_early(problem, error)
        self._gaps.add(selected.name, problem)
        (self._refused_calls[selected.training] if group is None else group.refused).add(key)

    def _give_up(self, key: Key, problem: str, first_batch: bool) -> None:
        """The field has no row for each sample, so a later batch could fit only by chance."""
        if first_batch:
            self._gaps.raise_if_early(problem, _Misfit())
        self._given_up.add(key)
        self._gaps.add(key[1], problem, for_good=True)

    def _capture(self, key: Key, selected: Selected, batch: Batch, group: _Group | None) -> None:
        if selected.kind in _NO_SAMPLES and selected.name != "loss#samples":
            raise _Misfit("it has no row for each sample (parameters go under `params`)")
        try:
            parts = split(selected.value, batch)
        except OpwatchError as error:
            raise _Misfit(str(error)) from None
        group = group or self._group_of_call(selected, batch, next(iter(parts.values())))
        if len(group.rows):
            columns = {s: capture(rows, group.rows, self._copier) for s, rows in parts.items()}
            place = selected.call if selected.kind == "grad" else 0  # those come last to first
            group.seen.setdefault(key, []).append((place, columns))
            scale = self.step.loss_scale if self.step and selected.kind == "grad" else None
            if scale is not None and group.loss_scale is None:
                group.loss_scale = self._copier.snapshot(scale.reshape(1))
        else:
            for rows in parts.values():
                if isinstance(rows.values, torch.Tensor):
                    self._copier.warm_up(rows.values.device)

    def _group_of_call(self, selected: Selected, batch: Batch, rows: Rows) -> _Group:
        call = (selected.training, selected.call)
        if call not in self._by_call:
            self._by_call[call] = self._open(batch, len(rows), selected.training)
            self._by_call[call].refused = self._refused_calls[selected.training]
        group = self._by_call[call]
        if len(rows) != group.size:
            raise OpwatchError(f"it has {len(rows)} rows, and an earlier field has {group.size}")
        return group

    def _open(self, batch: Batch, size: int, training: bool) -> _Group:
        config, context = self._config, self._context
        number = self._batches[training]
        self._batches[training] += 1
        bare = config.mode == "simple" or batch.size is None
        if config.mode == "hash":
            self.without_ids += bare or batch.ids is None
            rows = sampling.by_hash([] if bare else batch.ids or [], config.interval)
        elif config.mode == "random":
            stream = (context.rank, context.step, training, number)
            rows = sampling.at_random(size, config.interval, stream)
        else:
            rows = np.arange(size)
        ids = contents = None
        if len(rows) and not bare:
            ids = self._texts(batch.ids, rows, size, "sample_id")
            contents = self._texts(batch.contents, rows, size, "sample_content")
        self._groups.append(_Group(number, training, size, rows, ids, contents))
        return self._groups[-1]

    def _texts(
        self, items: list[int | str] | list[str] | None, rows: sampling.Indices, size: int, key: str
    ) -> list[str] | None:
        if items is not None and len(items) != size:
            raise OpwatchError(f"{key} has {len(items)} entries for a batch of {size} samples")
        return None if items is None else [str(items[row]) for row in rows.tolist()]

    def take(self, step: int, training: bool) -> list[Samples]:
        """The records so far of training, or of evaluation."""
        with self._lock:
            done = [group for group in self._groups if group.training == training]
            if not done:
                return []
            self._groups = [group for group in self._groups if group.training != training]
            kept = {batch: g for batch, g in self._by_batch.items() if g.training != training}
            self._by_batch = WeakKeyDictionary(kept)
            self._by_call = {call: g for call, g in self._by_call.items() if g.training != training}
            self._refused_calls[training] = set()
            for group in done:
                self._settle_doubts(group)
            return [record for group in done for record in self._records(group, step)]

    def _settle_doubts(self, group: _Group) -> None:
        for key, doubt in group.doubts.items():
            if not doubt.is_explained():
                self._give_up(key, doubt.problem, first_batch=group.number == 0)

    def reset_batch_count(self, training: bool) -> None:
        self._batches[training] = 0

    def _records(self, group: _Group, step: int) -> Iterator[Samples]:
        calls: dict[int, dict[str, Column]] = {}
        for key, by_call in group.seen.items():
            if key in group.refused or key in self._given_up:
                continue
            for call, (_, parts) in enumerate(sorted(by_call, key=itemgetter(0))):
                for suffix, column in parts.items():
                    name = self._column(key, group) + suffix
                    if name not in self._columns[key[0]]:
                        self._columns[key[0]].append(name)
                    calls.setdefault(call, {})[name] = column
        order = [name for field, names in self._columns.items() for name in names or [field]]
        for call, found in calls.items():
            keys = (step, group.training, group.number, call, group.rows)
            columns = {name: found.get(name) for name in order}
            yield Samples(*keys, group.ids, group.contents, columns, group.loss_scale)

    def _column(self, key: Key, group: _Group) -> str:
        """The field's name. If it selects several tensors, what tells them apart is added."""
        if key not in self._names:
            name, selected = key
            path, _, pick = selected.partition(":")[2].partition("#")
            if {other for other in (*self._names, *group.seen) if other[0] == name} == {key}:
                path = pick = ""
            elif path == self._config.fields[name].glob:
                path = ""
            self._names[key] = ".".join(filter(None, (name, path, pick)))
        return self._names[key]


def _wholes(batch: Batch, group: _Group) -> set[int]:
    """The rows of a value that covers the batch: one for each sample, or for each ragged value."""
    ragged = (batch.fields[key] for key in batch.layout.ragged if key in batch.fields)
    return {group.size, *map(len, ragged)}
