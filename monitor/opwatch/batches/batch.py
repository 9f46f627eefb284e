"""A batch of any shape: its fields, its size, its sample ids, and its samples."""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from opwatch.batches import graphs, nesting, values
from opwatch.batches.draws import Provenance
from opwatch.batches.ragged import RaggedKeys, RaggedLevels, join_offsets, take_offsets
from opwatch.batches.rows import Rows, own_rows
from opwatch.errors import OpwatchError


@dataclass(frozen=True)
class Layout:
    """What the config says about every batch."""

    #: The config's keys of these names.
    sample_id: str | None = None
    sample_content: str | None = None
    ragged: Mapping[str, RaggedLevels] = field(default_factory=dict)

    @cached_property
    def _label_keys(self) -> dict[str, str]:
        """The keys that say which samples a batch holds, by their setting."""
        named = {"sample_id": self.sample_id, "sample_content": self.sample_content}
        return {setting: key for setting, key in named.items() if key is not None}

    @cached_property
    def _keys(self) -> RaggedKeys:
        return RaggedKeys.of(self.ragged)

    @cached_property
    def _finder(self) -> nesting.FieldFinder:
        keys = self._keys
        named = {self.sample_id, self.sample_content, *keys.chains}.union(*keys.chains.values())
        return nesting.FieldFinder(filter(None, named), keys.inner | keys.offsets)


class Batch:
    """One [batch](batches.md#fields) of the loop. Nothing is inspected until it is asked for."""

    def __init__(self, data: Any, layout: Layout | None = None) -> None:
        #: What the loop is handed.
        self.data = data
        #: The config's `Layout`.
        self.layout = layout or Layout()
        #: What [`balance`](balance.md#the-gradient) has set, or else 1, False and True.
        self.weight, self.borrowed, self.ends_window = 1.0, False, True
        #: The argument of `monitor.batches()`.
        self.training: bool | None = None
        self.origin = Provenance()  # which a batch of other data does not inherit
        self._anonymous = False

    @classmethod
    def from_fields(cls, containers: Any, fields: Mapping[str, Any], layout: Layout) -> Batch:
        """A batch of `containers` that hold None for each field, with `fields` put in."""
        batch = cls(nesting.substitute(containers, {}, fields), layout)
        batch.fields = dict(fields)
        return batch

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Its values by dotted key. A bare tensor's key is `""`."""
        return self.layout._finder.fields(self.data)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of samples according to each field that tells."""
        keys = self.layout._keys
        keys.present(self.fields)
        counts = {k: keys.entries(self.fields, k) for k in self.fields if k not in keys.inner}
        return {key: count for key, count in counts.items() if count is not None}

    @cached_property
    def size(self) -> int | None:
        """The number of ids, or else the size that most fields have. None without fields."""
        if (count := graphs.count(self.data)) is not None:
            return count
        if self.layout.sample_id in self.sizes:
            return self.sizes[self.layout.sample_id]
        return Counter(self.sizes.values()).most_common(1)[0][0] if self.sizes else None

    @cached_property
    def ids(self) -> list[int | str] | None:
        """The values of `sample_id` and, as `contents`, of `sample_content`. Either may be None."""
        items = self._items(self.layout.sample_id)
        return None if items is None else [i if type(i) is int else _text(i) for i in items]

    @cached_property
    def contents(self) -> list[str] | None:
        items = self._items(self.layout.sample_content)
        return None if items is None else [_text(item) for item in items]

    @property
    def drawn(self) -> tuple[Any, list[int]] | None:
        """The map-style data set and the indices that a DataLoader made it of, if that is known."""
        draws = self.origin.draws
        return (draws[0].loader.dataset, draws[0].indices) if self.origin.certain else None

    def _without_ids(self) -> Batch:
        """The same data with nothing that names its samples, for when it may be another batch."""
        batch = copy.copy(self)
        batch._anonymous = True
        batch.ids = batch.contents = None
        batch.origin = Provenance()
        return batch

    def check(self) -> int:
        """Return the size, or raise if the fields do not divide into that many samples."""
        if self.size is None:
            raise OpwatchError(
                f"a batch of type {type(self.data).__name__} has no tensor or list of samples"
            )
        for key, size in self.sizes.items():
            if size != self.size:
                other = next(k for k, n in self.sizes.items() if n == self.size)
                raise OpwatchError(
                    f"the fields disagree on the batch size: {key!r} has {size} samples, "
                    f"but {other!r} has {self.size}"
                )
        _ = self._bounds  # raises if offsets do not fit their values
        return self.size

    def take(self, rows: Iterable[int] | slice) -> Batch:
        """The samples at `rows`, in the same containers. Tensors may be views of this batch's."""
        every = range(self.check())
        if isinstance(rows, slice):
            picked = list(every[rows])
        else:
            picked = [every[operator.index(row)] for row in values.as_list(rows)]
        taken = {}
        for key, value in self.fields.items():
            if key in self._bounds or key in self.layout._keys.offsets:
                bounds = self._bounds.get(key, range(len(every) + 1))
                cut = take_offsets if key in self.layout._keys.offsets else values.take_spans
                taken[key] = cut(value, [(bounds[row], bounds[row + 1]) for row in picked])
            elif key in self.sizes:
                taken[key] = values.take(value, picked)
        return self.replace(taken)

    def join(self, *others: Batch) -> Batch:
        """These samples, then those of `others`. Containers and constants are this batch's."""
        for other in others:
            if odd := sorted(self.fields.keys() ^ other.fields.keys()):
                raise OpwatchError(f"cannot join batches when only some have the field {odd[0]!r}")
        joined = {}
        for key in self.fields:
            parts = [batch.fields[key] for batch in (self, *others)]
            try:
                join = join_offsets if key in self.layout._keys.offsets else values.join
                joined[key] = join(parts)
            except (RuntimeError, TypeError, ValueError) as error:
                raise OpwatchError(f"cannot join the field {key!r}: {error}") from error
        return self.replace(joined)

    def replace(self, fields: Mapping[str, Any]) -> Batch:
        """A batch with these values for some of its fields. This one is left as it is."""
        if unknown := fields.keys() - self.fields.keys():
            raise OpwatchError(f"the batch has no field {min(unknown)!r}; {self._has()}")
        batch = self.with_data(nesting.substitute(self.data, self.fields, fields))
        batch.fields = {**self.fields, **fields}
        return batch

    def with_data(self, data: Any) -> Batch:
        """A batch of other data, with the same `weight`, `borrowed` and `ends_window`."""
        batch = Batch(data, self.layout)
        batch.borrowed, batch.weight, batch.training = self.borrowed, self.weight, self.training
        batch.ends_window, batch._anonymous = self.ends_window, self._anonymous
        return batch

    def split(self, value: Any, like: str | None = None) -> dict[str, Rows]:
        """Divide a field, or a value computed from the batch, into `Rows`.

        The result has the one key `""`, or for a KeyedJaggedTensor one for each feature. Flat rows
        follow the ragged field `like`, or else the one that has as many rows. Reading offsets on a
        GPU waits for it.
        """
        count = values.count(value)
        if count is None:
            raise OpwatchError(f"a {type(value).__name__} without a first axis has no samples")
        if like is None and self.layout.ragged:
            like = next((k for k in self.layout._keys.inner if self.fields.get(k) is value), None)
        if like is None and self.size in (None, count):
            return own_rows(value)
        if like is not None and like not in self._bounds:
            raise OpwatchError(f"{like!r} is not a ragged field of the batch")
        options = self._bounds.values() if like is None else [self._bounds[like]]
        # A level of offsets has one more entry than it has lengths.
        rows = count - (like in self.layout._keys.offsets and self.fields[like] is value)
        fitting = {tuple(bounds) for bounds in options if bounds[-1] == rows}
        if len(fitting) != 1:
            why = "several ragged fields have" if fitting else "no ragged field has"
            raise OpwatchError(
                f"cannot divide {count} rows among {self.size} samples: {why} as many rows"
            )
        return {"": Rows(value, fitting.pop())}

    @cached_property
    def _bounds(self) -> dict[str, list[int]]:
        return graphs.bounds(self.data, self.fields) | self.layout._keys.bounds(self.fields)

    @cached_property
    def row_bounds(self) -> dict[str, list[int]]:
        """Where the samples divide each ragged field, unless the offsets are wrong."""
        try:
            return self._bounds
        except OpwatchError:
            return {}

    def _labels(self) -> dict[str, Any]:
        """The ids and contents that a loop may pop before `model(**batch)`."""
        keys, data = self.layout._label_keys, self.data
        if not (keys and isinstance(data, MutableMapping)):
            return {}
        return {key: data[key] for key in keys.values() if key in data}

    def _why_no_items(self, key: str) -> str | None:
        """What keeps `key` from giving one value for each sample."""
        if key not in self.fields:
            return f"is not in the batch; {self._has()}"
        if (count := self.sizes.get(key)) is None:  # a constant, or a ragged field
            count = 1 if values.count(self.fields[key]) is None else self.size
        if self.size in (None, count):
            return None
        return f"has {count} {'entry' if count == 1 else 'entries'} for {self.size} samples"

    def _items(self, key: str | None) -> Sequence[Any] | None:
        """One plain value for each sample from the field `key`. Never the cause of a crash."""
        if key is None or self._anonymous or self._why_no_items(key):
            return None
        value = self.fields[key]
        if values.count(value) is None:  # a loader with batch_size=None yields single samples
            return [_plain(value)]
        if key in self.layout._keys.inner or (isinstance(value, torch.Tensor) and value.is_nested):
            value = self.split(value)[""]
        return [_plain(item) for item in values.as_list(value)]

    def _has(self) -> str:
        if not self.fields:
            return f"a batch of type {type(self.data).__name__} has no fields"
        return f"its keys are {', '.join(map(repr, self.fields))}"


def _plain(item: Any) -> Any:
    item = item.tolist() if hasattr(item, "tolist") else item
    return item[0] if isinstance(item, list) and len(item) == 1 else item


def _text(item: Any) -> str:
    return item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item)
