"""Finds the batch's rows in a model's input, which the loop may have rearranged."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from opwatch.batches.evidence import equal_ranks, equal_rows, same_values
from opwatch.batches.samples import BatchRows, Held

_FEWEST_RANKED = 16  # values; fewer may have the same ranks by chance


@dataclass
class CallInputs:
    #: By the last part of their keys, in the order of the arguments.
    inputs: dict[str, Held]
    builds_graph: bool
    module: weakref.ref[nn.Module] | None

    @property
    def first(self) -> Held:
        return next(iter(self.inputs.values()))

    @property
    def has_sequence_first_layer(self) -> bool:
        module = None if self.module is None else self.module()
        layers = () if module is None else module.modules()
        return any(getattr(each, "batch_first", True) is False for each in layers)


class Placement(NamedTuple):
    """Where the rows of the batch are in one tensor."""

    #: The axis that has them, and the batch's row at each index of it, where that is known.
    axis: int
    rows: Sequence[int | None]
    #: The length of the other of its first two axes, if that may be one of tokens.
    tokens: int | None = None
    #: Where in the batch's row its first token is, if that is known.
    offset: int | None = None

    @classmethod
    def of(
        cls, held: Held, axis: int, rows: Sequence[int | None], offset: int | None = None
    ) -> Placement:
        has_tokens = len(held.shape) > 2 or (len(held.shape) == 2 and (axis or not held.is_float))
        return cls(axis, rows, held.shape[1 - axis] if has_tokens else None, offset)


def in_field(batch: BatchRows, key: str, sequence_first: bool) -> Placement | None:
    held = batch.fields[key]
    if (bounds := batch.ragged.get(key)) is not None:
        return Placement(0, [bisect_right(bounds, at) - 1 for at in range(held.shape[0])])
    axis = batch.axis_of(key, sequence_first)
    return None if axis is None else Placement.of(held, axis, range(batch.size), 0)


def shown_by_values(batch: BatchRows, call: CallInputs, sequence_first: bool) -> list[Placement]:
    """One for each input in which the batch's values are found."""
    found: list[Placement] = []
    main: Placement | None = None
    for held in call.inputs.values():
        best = max(_options(batch, held, sequence_first), key=_known, default=None)
        if best is None or 2 * _known(best) < 1:
            continue
        # Activations have the rows of the first input, or of another one like it.
        if main is None or len(best.rows) != len(main.rows) or held.shape == call.first.shape:
            found.append(best)
        main = best if held is call.first else main
    return found or list(_by_prompt(batch, call))


def _known(placement: Placement) -> float:
    return sum(row is not None for row in placement.rows) / len(placement.rows)


def _options(batch: BatchRows, held: Held, sequence_first: bool) -> Iterator[Placement]:
    if (given := held.values) is None:
        return
    for key, field in batch.fields.items():
        source = in_field(batch, key, sequence_first)
        if source is None or field.values is None or field.values.is_complex() > given.is_complex():
            continue
        original = field.values.movedim(source.axis, 0)
        if len(original) != len(source.rows):
            continue
        for axis in range(min(given.dim(), 2)):
            lines = given.movedim(axis, 0)
            if len(lines) != held.shape[axis] or (axis and lines.dim() != original.dim()):
                continue
            for equal, offset in _matches(lines, original):
                rows = [sorted({source.rows[at] or 0 for at in each}) for each in equal]
                owners = [each[0] if each and batch.is_one_sample(each) else None for each in rows]
                yield Placement.of(held, axis, owners, offset)


def _matches(given: Tensor, original: Tensor) -> Iterator[tuple[list[list[int]], int | None]]:
    """Ways to read each row of `given` as rows of `original`, each with its first token's place."""
    count, each = len(original), len(given) // len(original)
    if given.numel() == original.numel() and len(given) % count == 0:
        distinct = count == 1 or not all(same_values(row, original[0]) for row in original[1:])
        if distinct and same_values(given, original.reshape(given.shape)):
            yield [[at // each] for at in range(len(given))], 0 if each == 1 else None
            return
    if given.dim() == original.dim() == 1:
        return  # single numbers, such as labels and time steps, are equal by chance
    if given[0].numel() == original[0].numel():
        yield equal_rows(given, original), 0
        is_large = count > 2 and given.numel() >= _FEWEST_RANKED and given[0].numel() > 2
        if len(given) == count and is_large and given.is_floating_point():
            equal = equal_ranks(given, original)
            if all(equal):
                yield equal, 0
    elif given.dim() == original.dim() and given.shape[2:] == original.shape[2:]:
        cut = original.shape[1] - given.shape[1]  # as for a language model's inputs and targets
        if cut > 0 and 2 * given.shape[1] >= original.shape[1]:
            yield equal_rows(given, original[:, :-cut]), 0
            yield equal_rows(given, original[:, cut:]), cut
    elif original.dim() > 2 and given.shape[1:] == original.shape[2:]:
        tokens = equal_rows(given, original.flatten(0, 1))
        yield [[at // original.shape[1] for at in each] for each in tokens], None


def _by_prompt(batch: BatchRows, call: CallInputs) -> Iterator[Placement]:
    """A trainer that generates has tokenized the batch itself, and may have shuffled it."""
    decode, held = batch.origin.decode, call.inputs.get("input_ids")
    if not (decode and batch.origin.prompts and held) or held.values is None:
        return
    prompts = [list(map(_squeezed, each)) for each in batch.origin.prompts]
    rows: list[int | None] = []
    with suppress(Exception):  # a tokenizer raises many kinds for an id that it lacks
        for tokens in held.values.tolist():
            text = _squeezed(decode(tokens))
            found = [at for at, each in enumerate(prompts) if all(part in text for part in each)]
            rows.append(found[0] if found and batch.is_one_sample(found) else None)
        yield Placement.of(held, 0, rows)


def _squeezed(text: str) -> str:
    """Tokenizers do not all give back spaces and capitals."""
    return "".join(text.split()).casefold()
