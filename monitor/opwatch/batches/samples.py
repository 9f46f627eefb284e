"""Names the sample in each row of a batch, and the documents that are packed into it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, TypeVar

from torch import Tensor

from opwatch.batches.batch import Batch
from opwatch.batches.collation import Collation, collation_of
from opwatch.batches.draws import Provenance

_CUMULATIVE = ("cu_seq_lens_q", "cu_seqlens_q", "cu_seq_lens", "cu_seqlens")
#: The fields, or the arguments of a model, that say where packed documents begin.
PACKING_KEYS = ("position_ids", "attention_mask", *_CUMULATIVE)
_DECODED_TOKENS = 48
T = TypeVar("T")


class Sample(NamedTuple):
    """A sample, or one document of it. What is not established is None."""

    #: Its row of the batch, or without batches of the model's input.
    row: int | None
    #: From `sample_id` and `sample_content`.
    id: int | str | None = None
    #: Its index in a data set, and in words which data set that is.
    dataset_index: int | None = None
    dataset: str | None = None
    content: str | None = None
    #: From `samples_at`, the `(start, stop)` of a packed document's tokens.
    span: tuple[int, int] | None = None
    #: From `samples_at`, the start of its text.
    text: str | None = None
    #: From `samples_at`, the part of the model's input that it takes up.
    share: float = 0.0


class Held(NamedTuple):
    """A tensor's shape, and its values or some of them, if they were kept."""

    shape: tuple[int, ...]
    values: Tensor | None
    is_float: bool


class BatchRows:
    """Says which sample each row is. Making one reads the batch's values, so it may take time."""

    def __init__(
        self, batch: Batch | None, fields: Mapping[str, Held], size: int, probes: bool = True
    ) -> None:
        """`fields` are on the host, and `size` is taken for the rows unless there is evidence."""
        self.fields, self.origin = fields, Provenance() if batch is None else batch.origin
        tensors = {key: each.values for key, each in fields.items() if each.values is not None}
        self._ids, self._contents = (None, None) if batch is None else (batch.ids, batch.contents)
        whole = {key: each for key, each in tensors.items() if each.shape == fields[key].shape}
        self._named = {key.rpartition(".")[2]: each for key, each in whole.items()}
        self._draw = draw = self.origin.draw(list(tensors.values()))
        self._collation: Collation | None = None
        if draw is not None:
            self._collation = collation_of(draw, tensors, probes)
        #: The fields whose rows are not one for each sample, and where the samples divide them.
        self.ragged: Mapping[str, Sequence[int]] = {} if batch is None else batch.row_bounds
        #: Where the samples divide the one row that holds them all.
        self._cuts: Sequence[int] | None = None
        self.size = size
        vectors = {each.shape[0] for each in fields.values() if len(each.shape) == 1}
        if (found := self._collation) is not None:
            self._take(found)
        elif self._ids is None and len(vectors) == 1:
            [count] = vectors  # of labels, say
            if all(count in each.shape[:2] for each in fields.values()):
                self.size = count
        #: Something besides the order of a tensor's axes shows that `size` counts samples.
        self.is_counted = bool(self._collation or self._ids or self.ragged) or self.size in vectors

    def _take(self, found: Collation) -> None:
        assert self._draw is not None
        count = len(found.samples)
        if len(self._draw.indices) == 1 and not (self._draw.loader.collates or found.bounds):
            self._collation = None  # the data set's item is the whole batch
        elif not self.fields or any(count in each.shape[:2] for each in self.fields.values()):
            self.size = count
        elif count != self.size and not found.bounds:
            self._collation = None
        if found.bounds and count == 1:
            self._cuts = found.bounds
        elif found.bounds:
            joined = [key for key, each in self.fields.items() if each.shape[0] == found.bounds[-1]]
            self.ragged, self.size = dict.fromkeys(joined, found.bounds), count

    def axis_of(self, key: str, sequence_first: bool) -> int | None:
        """The axis along which a field has the rows. `sequence_first` is true of the model."""
        shape, found = self.fields[key].shape, self._collation
        if found is not None and found.sequence_first and shape[1:2] == (self.size,):
            return 1
        if shape[0] == self.size:
            return 0
        stacked = shape[0] % self.size == 0 and not sequence_first  # several rows for each sample
        return 1 if shape[1:2] == (self.size,) and found is None and not stacked else None

    def all(self) -> list[Sample]:
        """Every sample of the batch. Those whose rows are not known come last."""
        places = self._places()
        if self._cuts is not None or (self._draw and self._collation is None and self._ids is None):
            rows = [] if self._cuts else [self._name(row, None) for row in range(self.size)]
            return rows + [self._name(0 if self._cuts else None, at) for at in places]
        named = [self._name(row, self._place(row)) for row in range(self.size)]
        seen = {self._place(row) for row in range(self.size)}
        missed = [at for at in places if at not in seen] if None in seen else []
        return named + [self._name(None, at) for at in missed]

    def is_one_sample(self, rows: Sequence[int]) -> bool:
        """Whether the sampler drew the same index for all of `rows`."""
        indices = {self._name(row, self._place(row)).dataset_index for row in rows}
        return len(rows) == 1 or (len(indices) == 1 and None not in indices)

    def at(self, row: int, tokens: tuple[int, int] | None, share: float) -> Sample | None:
        """The sample that holds the first and the last of `tokens`, or else the whole row."""
        place, start = self._place(row), 0
        span = None if tokens is None else self._document(row, *tokens)
        if (cuts := self._cuts) is not None:
            places = {bisect_right(cuts, token) - 1 for token in tokens or ()}
            if len(places) != 1 or len(cuts) - 1 in places:  # after the last sample comes padding
                return None
            place = min(places)
            start = cuts[place]
            span = span or (start, cuts[place + 1])
        sample = self._name(row, place)._replace(text=self.text(row, span), share=share)
        if span is None:
            return sample
        width = max(each.shape[1] for each in self.fields.values() if len(each.shape) > 1)
        part = share * (span[1] - span[0]) / width
        return sample._replace(span=(span[0] - start, span[1] - start), share=part)

    def documents(self, row: int) -> list[tuple[Sample, int | None, int | None]]:
        """What `row` holds, without texts. A packed document comes with its tokens in the row."""
        bounds, cuts = self._document_bounds(row), self._cuts
        if cuts is not None:
            bounds = sorted({*cuts, *(each for each in bounds if each < cuts[-1])})
        elif len(bounds) <= 2:
            return [(self._name(row, self._place(row)), None, None)]
        found: list[tuple[Sample, int | None, int | None]] = []
        for start, stop in pairwise(bounds):
            place = self._place(row) if cuts is None else bisect_right(cuts, start) - 1
            first = 0 if cuts is None or place is None else cuts[place]
            sample = self._name(row, place)._replace(span=(start - first, stop - first))
            found.append((sample, start, stop))
        return found

    def _places(self) -> range:
        return range(0 if self._draw is None else len(self._draw.indices))

    def _place(self, row: int) -> int | None:
        if len(self._places()) == 1:
            return 0
        return None if self._collation is None else self._collation.samples[row]

    def _name(self, row: int | None, place: int | None) -> Sample:
        sample = Sample(
            row, self._label(self._ids, row, place), content=self._label(self._contents, row, place)
        )
        if self._draw is None or place is None:
            return sample
        dataset = self.origin.dataset or f"the loader's {type(self._draw.loader.dataset).__name__}"
        return sample._replace(dataset_index=self._draw.indices[place], dataset=dataset)

    def _label(self, labels: Sequence[T] | None, row: int | None, place: int | None) -> T | None:
        if labels is None:
            return None
        by_row = len(labels) == self.size and self._cuts is None
        if len(labels) == len(self._places()) and (self.origin.labels_as_drawn or not by_row):
            return None if place is None else labels[place]
        return labels[row] if by_row and row is not None else None

    def _tokens(self, key: str, row: int) -> Tensor | None:
        """One row of a field that has a value for each token."""
        field = self._named.get(key)
        return field[row] if field is not None and field.shape[:-1] == (self.size,) else None

    def _document(self, row: int, first: int, last: int) -> tuple[int, int] | None:
        bounds = self._document_bounds(row)
        spans = (span for span in pairwise(bounds) if span[0] <= first and last < span[1])
        return next(spans, None) if len(bounds) > 2 else None

    def _document_bounds(self, row: int) -> list[int]:
        if (positions := self._tokens("position_ids", row)) is not None:
            mask = self._tokens("attention_mask", row)
            used = list(range(len(positions)))
            if mask is not None and mask.shape == positions.shape:
                used = mask.nonzero().flatten().tolist()
            values = positions.tolist()
            starts = [b for a, b in pairwise(used) if values[b] <= min(values[a], values[used[0]])]
            return [used[0], *starts, used[-1] + 1] if used else []
        ends = next((self._named[key] for key in _CUMULATIVE if key in self._named), None)
        widths = [each.shape[1] for each in self.fields.values() if each.shape[:-1] == (self.size,)]
        if ends is None or not widths:
            return []
        width = max(widths)
        # They count through all the rows, unless each row has its own.
        own = ends[row] if ends.dim() == 2 and len(ends) == self.size else ends - row * width
        return sorted({0, *(end for end in own.flatten().tolist() if 0 < end <= width)})

    def text(self, row: int, span: tuple[int, int] | None) -> str | None:
        """The start of the row's tokens, or of a `span` of them, decoded."""
        if self.origin.prompts[row:]:
            return next(reversed(self.origin.prompts[row]), None)
        tokens, mask = self._tokens("input_ids", row), self._tokens("attention_mask", row)
        collate = None if self._draw is None else self._draw.loader.collate
        decode = self.origin.decode or getattr(getattr(collate, "tokenizer", None), "decode", None)
        if decode is None or tokens is None:
            return None
        if span is not None:
            tokens = tokens[slice(*span)]
        elif mask is not None and mask.shape == tokens.shape:
            tokens = tokens[mask != 0]
        with suppress(Exception):  # a tokenizer raises many kinds for an id that it lacks
            return str(decode(tokens[:_DECODED_TOKENS].tolist()))
        return None
