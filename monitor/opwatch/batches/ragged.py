"""Flat values whose samples are marked by one or more levels of offsets or lengths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch

from opwatch.batches import values
from opwatch.errors import OpwatchError
from opwatch.tensors.containers import like


class RaggedLevels(Protocol):
    """The keys of a field's levels, outermost first. Exactly one of the two is not empty."""

    @property
    def offsets(self) -> tuple[str, ...]: ...

    @property
    def lengths(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class RaggedKeys:
    """The part that each key plays in the ragged fields of a layout."""

    chains: dict[str, tuple[str, ...]]  # the key of the values -> the keys of its levels
    offsets: frozenset[str]
    inner: frozenset[str]  # keys without one entry for each sample: values and deeper levels

    @classmethod
    def of(cls, ragged: Mapping[str, RaggedLevels]) -> RaggedKeys:
        chains = {key: tuple(spec.offsets or spec.lengths) for key, spec in ragged.items()}
        offsets = frozenset(level for spec in ragged.values() for level in spec.offsets)
        inner = frozenset(k for key, levels in chains.items() for k in (*levels[1:], key))
        return cls(chains, offsets, inner)

    def present(self, fields: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        """The chains whose values are among `fields`."""
        chains = {key: levels for key, levels in self.chains.items() if key in fields}
        for key, levels in chains.items():
            for name in (*levels, key):
                if values.count(fields.get(name)) is None:
                    raise OpwatchError(
                        f"the ragged field {key!r} needs a tensor or list at {name!r}; "
                        f"the batch has {', '.join(map(repr, fields))}"
                    )
        return chains

    def bounds(self, fields: Mapping[str, Any]) -> dict[str, list[int]]:
        """Where each sample starts and the last one stops, for the values and the deeper levels.

        In a level of offsets they count its lengths, of which there is one fewer.
        """
        found = {}
        for key, levels in self.present(fields).items():
            outer = None
            for level, below in pairwise((*levels, key)):
                marks = self._marks(fields, level, below)
                found[below] = outer = marks if outer is None else [marks[i] for i in outer]
        return found

    def entries(self, fields: Mapping[str, Any], key: str) -> int | None:
        count = values.count(fields[key])
        return count - 1 if count and key in self.offsets else count

    def _marks(self, fields: Mapping[str, Any], level: str, below: str) -> list[int]:
        numbers = values.as_list(fields[level])
        kind = "offsets" if level in self.offsets else "lengths"
        if not all(type(number) is int for number in numbers):
            raise OpwatchError(f"the {kind} {level!r} must be integers along one axis")
        marks = (numbers or [0]) if kind == "offsets" else values.bounds_of(numbers)
        if any(stop < start for start, stop in pairwise(marks)):
            raise OpwatchError(f"the {kind} {level!r} give an entry a negative length")
        if (marks[0], marks[-1]) != (0, total := self.entries(fields, below)):
            raise OpwatchError(
                f"the {kind} {level!r} run from {marks[0]} to {marks[-1]}, but must run from 0 "
                f"to {total}, the number of entries in {below!r}"
            )
        return marks


def take_offsets(offsets: Any, spans: Sequence[tuple[int, int]]) -> Any:
    lengths = _lengths(offsets)
    return _offsets([n for start, stop in spans for n in lengths[start:stop]], offsets)


def join_offsets(parts: Sequence[Any]) -> Any:
    return _offsets([n for part in parts for n in _lengths(part)], parts[0])


def _lengths(offsets: Any) -> list[int]:
    return [stop - start for start, stop in pairwise(values.as_list(offsets))]


def _offsets(lengths: list[int], template: Any) -> Any:
    marks = values.bounds_of(lengths)
    if isinstance(template, torch.Tensor):
        return template.new_tensor(marks)
    if isinstance(template, np.ndarray):
        return np.array(marks, dtype=template.dtype)
    return like(template, marks)
