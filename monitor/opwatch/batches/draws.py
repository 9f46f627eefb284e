"""What a DataLoader drew from its data set for each batch, and which batch came of which draw."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opwatch._torch import LoaderSetup
from opwatch.batches.evidence import is_plain, on_host, same_values, shrunk, varies
from opwatch.tensors.tree import tensors_in

#: Wrappers such as Accelerate's fetch a batch or two before they hand one on.
LOOKAHEAD = 3
_MAX_KEPT_SAMPLE_BYTES = 2**20


@dataclass(eq=False)
class Draw:
    """One batch as its loader made it."""

    loader: LoaderSetup
    indices: list[int]
    #: What a collator of the user's was given, if that was in this process.
    samples: list[Any] | None
    #: Those of the batch, for as long as it has to be recognised by them.
    tensors: list[Tensor]
    is_shrunk: bool = False

    def shrink(self) -> None:
        if not self.is_shrunk:
            self.is_shrunk = True
            size = sum(tensor.nbytes for tensor in self.tensors)
            self.tensors = list(map(shrunk, self.tensors))
            if size > _MAX_KEPT_SAMPLE_BYTES:
                self.samples = None


@dataclass
class Provenance:
    """What is known of a batch besides its data."""

    #: The draw that it came of is among these, if it came of any. One alone may be `certain`.
    draws: Sequence[Draw] = ()
    certain: bool = False
    #: The name by which the user knows the data set.
    dataset: str | None = None
    decode: Callable[[list[int]], str] | None = None
    #: For each row of a batch that is not tokenized yet, texts that the model's input will hold.
    prompts: list[list[str]] = field(default_factory=list)
    #: Ids and contents went around the collator, so they are in the order of the draw.
    labels_as_drawn: bool = False

    def draw(self, tensors: Sequence[Tensor]) -> Draw | None:
        """The draw that has most of the values of `tensors`. It may wait for the GPU."""
        if self.certain or not self.draws:
            return next(iter(self.draws), None)
        given = [each for tensor in tensors if varies(each := on_host(shrunk(tensor)))]
        scores = [
            sum(any(same_values(a, b) for a in given) for b in map(shrunk, each.tensors))
            for each in self.draws
        ]
        best = [each for each, n in zip(self.draws, scores, strict=True) if 0 < n == max(scores)]
        return best[0] if best and all(e.indices == best[0].indices for e in best) else None


class RecentDraws:
    """The last draws on the threads that listen, which a wrapper may yet move or rebuild."""

    _listening = threading.local()

    def __init__(self, kept: int = LOOKAHEAD, wants: Callable[[Any], bool] | None = None) -> None:
        """`wants` is asked about each data set."""
        self.wants = wants or (lambda dataset: True)
        self._draws = deque[tuple[Draw, Any]](maxlen=kept)

    @classmethod
    def listeners(cls) -> tuple[RecentDraws, ...]:
        return getattr(cls._listening, "all", ())

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = self.listeners()
        self._listening.all = (*before, self)
        try:
            yield
        finally:
            self._listening.all = before

    def add(self, draw: Draw, data: Any) -> None:
        self._draws.append((draw, data))

    def origin_of(self, data: Any) -> Provenance:
        """Never reads a tensor's values."""
        found = [at for at, (_, made) in enumerate(self._draws) if made is data][-1:]
        if self._draws and not found:
            own = {id(tensor) for _, tensor in tensors_in(data)}
            shares = [not own.isdisjoint(map(id, draw.tensors)) for draw, _ in self._draws]
            found = [at for at, shared in enumerate(shares) if shared]
            if not own:  # samples that are not collated yet
                equal = (at for at, (_, made) in enumerate(self._draws) if _equal(made, data))
                found = list(equal)[:1]
            if len(found) > 1:  # as from `zip`, whose rows have no one index
                return Provenance()
        if not found:
            return Provenance([draw for draw, _ in self._draws])
        for _ in range(found[0]):
            self._draws.popleft()
        return Provenance([self._draws.popleft()[0]], certain=True)


def _equal(made: Any, data: Any) -> bool:
    with suppress(ValueError, RuntimeError):  # arrays have no one answer
        return type(made) is type(data) and bool(made == data)
    return False


def plain_tensors(data: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_in(data) if is_plain(tensor)]
