"""The calls of one pass, recorded so that the monitor can make them again.

An entry holds no activation. It refers to the entry that made a tensor, and keeps a tensor itself
only if that has no graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.calls import Arguments
from opwatch.bus.source import Site
from opwatch.tensors.rng import Generator, RandomState
from opwatch.tensors.tree import map_tensors

MAX_CALLS = 256
#: Stands for each tensor in an entry's `template`.
_HOLE = torch.empty(0, device="meta")


class Source(NamedTuple):
    """Where an argument came from: an earlier entry, or outside the recording."""

    entry: Entry | None
    key: str
    #: The tensor, if it was kept, and its version at the call.
    value: Tensor | None
    version: int
    #: It had a graph that was not recorded, so at most its values were kept.
    is_cut: bool = False

    @property
    def intact(self) -> Tensor | None:
        value = self.value
        return value if value is not None and _torch.tensor_version(value) == self.version else None


class Entry:
    """One call, with the modes that it was made in."""

    def __init__(
        self,
        function: Callable[..., Any] | None,
        arguments: Arguments,
        source_of: Callable[[Tensor], Source],
        site: Site | None,
    ) -> None:
        self.function, self.site = function, site
        self.grad_enabled = _torch.builds_graph()
        self.autocast = _torch.autocast_dtypes()
        self.sources: list[Source] = []
        self.random_before: RandomState | None = None
        #: The positions among `sources` of the tensors that it changed in place.
        self.writes: Sequence[int] = ()
        self.failed = False

        def note(key: str, tensor: Tensor) -> Tensor:
            self.sources.append(source_of(tensor))
            return _HOLE

        self._template: Any = None
        with suppress(Exception):  # A container of the user's may refuse to be rebuilt.
            self._template = map_tensors(arguments, note, copy=True)

    @property
    def has_arguments(self) -> bool:
        return self._template is not None

    def filled(self, tensors: Sequence[Tensor]) -> Arguments:
        """Its arguments, with a tensor for each of `sources`."""
        remaining = iter(tensors)

        def fill(key: str, tensor: Tensor) -> Tensor:
            return next(remaining) if tensor is _HOLE else tensor

        arguments: Arguments = map_tensors(self._template, fill, copy=True)
        return arguments


class BackwardCall(Entry):
    #: Of the tensors that `Pass.scalar_losses` has.
    losses: Sequence[Source] = ()


class ClipCall(Entry):
    """A call whose first argument is a list of parameters, which is too long to walk each step."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Sequence[Tensor],
        others: Arguments,
        source_of: Callable[[Tensor], Source],
        site: Site | None,
    ) -> None:
        super().__init__(function, others, source_of, site)
        args, kwargs = self._template
        self._template = ([_HOLE] * len(parameters), *args), kwargs
        self.sources[:0] = [
            Source(None, "", each, _torch.tensor_version(each)) for each in parameters
        ]


class RootCall(Entry):
    """An outermost call of a watched module, or of a `function` that stands for it."""

    random_before: RandomState

    def __init__(
        self,
        module: nn.Module,
        arguments: Arguments,
        source_of: Callable[[Tensor], Source],
        site: Site | None,
        generators: Sequence[Generator],
        function: Callable[..., Any] | None = None,
    ) -> None:
        args, kwargs = arguments
        #: The key-value caches of generation, which the call extends: each weakly, with its length.
        self.caches = {
            name: (weakref.ref(value), value.get_seq_length())
            for name, value in kwargs.items()
            if hasattr(type(value), "crop") and hasattr(type(value), "get_seq_length")
        }
        if self.caches:
            kwargs = {name: value for name, value in kwargs.items() if name not in self.caches}
        super().__init__(function, (args, kwargs), source_of, site)
        self.module, self.training = weakref.ref(module), module.training
        self.random_before = RandomState.now(generators)
        self.random_after: RandomState | None = None
        #: For an evaluation, its own pass. It is recorded with the training around it.
        self.evaluation: Any = None
        #: Made inside a call of a `function`, which stands for it.
        self.is_nested = False

    @property
    def arguments(self) -> Arguments | None:
        """None if some came out of a graph, whose activations we must not keep alive."""
        kept = [each.value for each in self.sources if each.value is not None and not each.is_cut]
        return self.filled(kept) if self._template and len(kept) == len(self.sources) else None

    def returned(self) -> None:
        self.random_after = RandomState.now([each for each, _ in self.random_before.own])

    def release_inputs(self) -> None:
        self.sources, self._template = [], None


class Recording:
    def __init__(self) -> None:
        #: What a rerun goes through, in order.
        self.entries: list[Entry] = []
        #: The model calls of training, also those that an entry makes itself.
        self.calls: list[RootCall] = []
        #: All that the loop did between its batch and its first model call is among the entries.
        self.from_start = False
        #: The inputs were let go, so that memory does not grow with accumulation.
        self.released = False

    @property
    def is_overwritten(self) -> bool:
        """Whether the loop has changed a model's input in place since the call."""
        sources = (source for call in self.calls for source in call.sources if source.entry is None)
        return any(source.value is not None and source.intact is None for source in sources)

    def inputs(self) -> list[Tensor]:
        return [
            each.value for call in self.calls for each in call.sources if each.value is not None
        ]

    def release_inputs(self) -> None:
        self.released, self.entries = True, []
        for call in self.calls:
            call.release_inputs()
