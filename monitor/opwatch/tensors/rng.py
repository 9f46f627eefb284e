"""The state of the random generators."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
_MT19937_BYTES = 4 * 625  # its words, and its position among them


@dataclass(frozen=True, eq=False)
class RandomState:
    """That of the global generators, and of some that a model holds."""

    cpu: torch.Tensor
    #: Of every GPU, since the current one need not be the model's.
    cuda: dict[int, torch.Tensor]
    python: tuple[Any, ...]
    numpy: dict[str, Any]
    own: tuple[tuple[Generator, Any], ...] = ()

    @classmethod
    def now(cls, own: Sequence[Generator] = ()) -> RandomState:
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        return cls(
            torch.get_rng_state(),
            {index: generator.get_state() for index, generator in enumerate(gpus)},
            _python.state(),
            _numpy.state(),
            tuple((generator, _state_of(generator)) for generator in own),
        )

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for index, state in self.cuda.items():
            torch.cuda.default_generators[index].set_state(state)
        random.setstate(self.python)
        if np.random.get_state(legacy=False)["bit_generator"] != (
            name := self.numpy["bit_generator"]
        ):
            np.random.set_bit_generator(getattr(np.random, name)())  # type: ignore[attr-defined]
        np.random.set_state(self.numpy)
        _numpy.forget()
        for generator, own in self.own:
            _set_state(generator, own)

    def same_as(self, other: RandomState) -> bool:
        return (
            torch.equal(self.cpu, other.cpu)
            and all(torch.equal(s, other.cuda.get(i, s)) for i, s in self.cuda.items())
            and self.python == other.python
            and _equal(self.numpy, other.numpy)
            and all(_equal(a, b) for (_, a), (_, b) in zip(self.own, other.own, strict=False))
        )


class _GlobalNumPy:
    """Asking for its state takes longer than all the others together, and most loops never draw."""

    def __init__(self) -> None:
        self._last: tuple[Any, bytes, dict[str, Any]] | None = None

    def forget(self) -> None:
        self._last = None

    def state(self) -> dict[str, Any]:
        source = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(source) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        memory = ctypes.string_at(source.ctypes.state_address, _MT19937_BYTES)
        last = self._last
        # Drawing a normal that was kept back changes nothing in that memory.
        if last is None or last[0] is not source or last[1] != memory or last[2]["has_gauss"]:
            last = self._last = source, memory, np.random.get_state(legacy=False)
        return last[2]


class _GlobalPython:
    """Its state is 625 integer objects, so the last is used again while the memory is the same."""

    def __init__(self) -> None:
        self._source = source = random.random.__self__  # type: ignore[attr-defined]
        start = object.__basicsize__
        self._span = id(source) + start, random.Random.__base__.__basicsize__ - start  # type: ignore[union-attr]
        self._last: tuple[Any, tuple[Any, ...]] = None, ()

    def state(self) -> tuple[Any, ...]:
        key = ctypes.string_at(*self._span), self._source.gauss_next
        if key != self._last[0]:
            self._last = key, random.getstate()
        return self._last[1]


_numpy, _python = _GlobalNumPy(), _GlobalPython()


def is_generator(value: object) -> bool:
    """Whether it is one with a state, unlike `random.SystemRandom`."""
    return issubclass(type(value), Generator) and type(value) is not random.SystemRandom


def _state_of(generator: Generator) -> Any:
    match generator:
        case np.random.Generator():
            return generator.bit_generator.state
        case np.random.RandomState():
            return generator.get_state(legacy=False)
        case random.Random():
            return generator.getstate()
        case _:
            return generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case _:
            generator.set_state(state)


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray | torch.Tensor):
        return bool((one == other).all())
    return bool(one == other)
