"""Decides which of the batches that were handed over a model call works on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.batches.stream import FetchedBatch, Stream
from opwatch.tensors.tree import tensors_in

MAX_WAITING = 1024


class Pairing:
    """Goes by the call's tensors where it can, and otherwise by the order of hand-over."""

    def __init__(self, warn: Callable[[], None]) -> None:
        self.streams: list[Stream] = []  # oldest hand-over first
        self.newest = -1  # the number of the last hand-over
        self._trained_up_to = -1
        self._warn = warn

    def add(self, fetched: FetchedBatch, stream: Stream) -> None:
        fetched.number = fetched.seen_up_to = self.newest + 1
        self.streams = [s for s in self.streams if s is not stream and _may_be_used(s)] + [stream]
        stream.waiting.append(fetched)
        self.newest = fetched.number

    def front(self) -> Stream | None:
        """The stream that a call is most likely for."""
        return next((s for s in reversed(self.streams) if s.waiting or not _is_over(s)), None)

    def for_call(self, module: int | None, arguments: Any, evaluation: bool) -> FetchedBatch | None:
        """The batch of a call of `module`, or of a backward if that is None."""
        streams = [s for s in self.streams if s.waiting or s.current]
        if evaluation:
            streams = [s for s in streams if not s.trains and not _is_over(s)]
            streams = streams[-1:]
        else:
            streams = [s for s in streams if s.training is not False and not _is_spent(s)]
        if not streams:
            return None
        open_ones = [h for s in streams for h in (*_unfinished(s), *s.waiting)]
        doubt = len(open_ones) > 1 or any(s.lookahead > 1 for s in streams)
        options = [h for s in streams for h in (s.current, *s.waiting) if h] if doubt else []
        if (proven := _proven(options, arguments, _same_memory)) is not None:
            _stream_of(proven).uncertain = False
            return self._settle(proven, module, evaluation)

        # Left-overs of the last epoch come first in a loop that fetches ahead.
        stream = next((s for s in streams if s.exhausted and s.waiting), streams[-1])
        if not stream.waiting or not self._moves_on(stream, module):
            return stream.current and self._settle(stream.current, module, evaluation)
        partners = [s for s in streams if s is not stream and _goes_along(s, stream)]
        chosen = stream.waiting[0]
        if partners or (stream.lookahead and len(stream.waiting) > stream.lookahead):
            proven = _proven([h for s in streams for h in s.waiting], arguments, _same_values)
            chosen, stream.uncertain = proven or chosen, proven is None
            if proven is None:
                self._warn()
        return self._settle(chosen, module, evaluation)

    def had_backward(self, fetched: FetchedBatch) -> None:
        """`fetched` has had a backward, and so have the batches that were zipped with it."""
        stream = _stream_of(fetched)
        for other in self.streams if not fetched.had_backward else ():
            fresh = bool(other.waiting) and other.waiting[-1].number > self._trained_up_to
            if other is not stream and fresh and not (other.closed or stream.closed):
                other.waiting.popleft()
        self._trained_up_to = self.newest
        fetched.had_backward = stream.had_backward = True
        fetched.evaluation = False

    def _moves_on(self, stream: Stream, module: int | None) -> bool:
        current = stream.current
        if current is None or current.had_backward:
            return True
        if module is None:
            return False
        # The same module is called again: for the next batch, or once more for this one?
        fetched_since = stream.waiting[-1].number > current.seen_up_to
        again = module in current.callers or not current.callers
        return again and (fetched_since or current.evaluation)

    def _settle(self, fetched: FetchedBatch, module: int | None, evaluation: bool) -> FetchedBatch:
        stream = _stream_of(fetched)
        if fetched is not stream.current:
            while stream.waiting[0] is not fetched:
                stream.waiting.popleft()  # the loop passed over it
            stream.lookahead = stream.lookahead or len(stream.waiting)
            stream.waiting.popleft()
            stream.left_without_backward |= (
                stream.current is not None and not stream.current.had_backward
            )
            stream.current, stream.used = fetched, True
            fetched.evaluation = evaluation
            if stream.uncertain:
                fetched.batch = fetched.batch._without_ids()
        if module is not None:
            fetched.callers.add(module)
        fetched.seen_up_to = self.newest
        return fetched

    def take_unused(self, stream: Stream) -> FetchedBatch:
        """The oldest waiting batch, for a loop that calls no model."""
        fetched = stream.current = stream.waiting.popleft()
        return fetched


def _stream_of(fetched: FetchedBatch) -> Stream:
    assert fetched.stream is not None  # only a trainer's batches have none
    return fetched.stream


def _is_over(stream: Stream) -> bool:
    return stream.exhausted and not stream.waiting and stream.lookahead <= 1


def _is_spent(stream: Stream) -> bool:
    """A finished evaluation, whose last batch must not be taken for a training one."""
    return stream.closed and not stream.had_backward and stream.used and not stream.waiting


def _may_be_used(stream: Stream) -> bool:
    """Once another stream hands over, a closed one matters only to a loop that fetches ahead."""
    return not stream.closed or bool(stream.exhausted and stream.lookahead > 1 and stream.waiting)


def _unfinished(stream: Stream) -> list[FetchedBatch]:
    return [stream.current] if stream.current and not stream.current.had_backward else []


def _goes_along(other: Stream, stream: Stream) -> bool:
    """Whether the loop fetched from both for this pass, as with `zip`."""
    since = -1 if stream.current is None else stream.current.number
    return not stream.exhausted and bool(other.waiting) and other.waiting[-1].number > since


def _proven(
    options: Iterable[FetchedBatch], arguments: Any, same: Callable[[Tensor, Tensor], bool]
) -> FetchedBatch | None:
    """The batch that shares most tensors with the call, if no other shares as many."""
    if not options:
        return None
    given = [tensor for _, tensor in tensors_in(arguments) if _is_plain(tensor)]
    scores = [
        (sum(any(same(a, b) for a in given) for b in filter(_is_plain, fetched.tensors())), fetched)
        for fetched in options
    ]
    best = max(score for score, _ in scores)
    winners = [fetched for score, fetched in scores if score == best]
    return winners[0] if best and len(winners) == 1 else None


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return plain and not _torch.is_transformed(tensor) and not tensor.is_meta


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() != 0


def _same_values(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.numel():
        return False
    return bool(torch.isclose(a, b.to(a), rtol=0, atol=0, equal_nan=True).all())
