"""The way from a loader, through the plugins, to the loop."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from opwatch.batches.batch import Batch
from opwatch.batches.stream import Handed, Stream

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker


class Batches:
    """What `monitor.batches()` returns: an iterator that starts anew once it has run out."""

    def __init__(self, feed: Feed, source: Iterable[Any], training: bool | None) -> None:
        self._feed, self._source, self._training = feed, source, training
        self._start()

    def __iter__(self) -> Iterator[Any]:
        if self._stream.exhausted:
            self._start()
        return self

    def __next__(self) -> Any:
        return next(self._running)

    def __len__(self) -> int:
        if self._feed.reshapes:
            raise TypeError("a plugin decides the number of batches, so it is not known in advance")
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._running.close()

    def _start(self) -> None:
        self._stream = Stream(self._training)
        self._running = self._feed.start(self._source, self._stream)


class Feed:
    def __init__(self, tracker: Tracker) -> None:
        self.reshapes = False
        self._tracker = tracker
        self._numbers = itertools.count()
        self._running: WeakKeyDictionary[Generator[Any], Stream] = WeakKeyDictionary()
        self._clones: bool | None = None  # whether the loop overwrites its batches; None: unknown

    def start(self, source: Iterable[Any], stream: Stream) -> Generator[Any]:
        tracker = self._tracker
        with self._out_of_sight():
            batches = self._as_batches(iter(source), stream.training)
            chain = [batches]
            for wrap in tracker.host.functions("wrap_batches").values():
                if (wrapped := wrap(batches=chain[-1], training=stream.training)) is not None:
                    chain.append(iter(wrapped))
                    self.reshapes |= not getattr(wrapped, "keeps_count", False)
        running = self._hand_over(chain, stream)
        self._running[running] = stream
        return running

    def open_streams(self) -> list[Stream]:
        return [stream for stream in self._running.values() if not stream.closed]

    def push(self, batch: Batch, stream: Stream) -> None:
        """Make current a batch that a trainer has fetched. It cannot be handed over again."""
        tracker = self._tracker
        batch.training = stream.training
        handed = Handed(batch, stream, next(self._numbers), time.perf_counter())
        handed.evaluation = stream.training is False
        with self._out_of_sight():
            tracker.host.hook.on_hand_over(batch=batch)
        tracker.pairing.add(handed)
        tracker.intake.use(tracker.pairing.take_unused(stream), handed.evaluation)

    def learn_from(self, handed: list[Handed]) -> None:
        """A step is over, so its batches show whether the loop overwrites them."""
        if handed:
            self._clones = self._clones or any(each.overwritten for each in handed)

    def is_loop_asking(self) -> bool:
        """False inside another loader, a hook or a worker."""
        return self._on_our_thread() and not self._tracker.calls.idle

    def close(self) -> None:
        for running in list(self._running):
            if not running.gi_running:  # type: ignore[attr-defined]
                running.close()

    def _as_batches(self, source: Iterator[Any], training: bool | None) -> Iterator[Batch]:
        for data in source:
            batch = Batch(data, self._tracker.layout)
            batch.training = training
            yield batch

    def _hand_over(self, chain: list[Iterator[Batch]], stream: Stream) -> Generator[Any]:
        try:
            while (handed := self._next(chain[-1], stream)) is not None:
                yield handed.batch.data
        finally:
            stream.closed = True
            with self._out_of_sight():
                for batches in reversed(chain):
                    getattr(batches, "close", bool)()

    def _next(self, batches: Iterator[Batch], stream: Stream) -> Handed | None:
        tracker, on_our_thread = self._tracker, self._on_our_thread()
        if on_our_thread:
            tracker.intake.batch_wanted(stream)
        asked_at = time.perf_counter()
        with self._out_of_sight():
            if stream.again:
                handed = stream.again.popleft().repeat(next(self._numbers))
            elif (batch := next(batches, None)) is None:
                handed = None
            else:
                batch.training = stream.training
                handed = Handed(batch, stream, next(self._numbers), asked_at)
                if tracker.rewinds and stream.training is not False and not stream.only_evaluated:
                    handed.keep(clone=self._clones is not False)
            if handed is not None:
                tracker.host.hook.on_hand_over(batch=handed.batch)
        if handed is None:
            stream.exhausted = stream.closed = True
        else:
            tracker.pairing.add(handed)
        if on_our_thread:
            tracker.intake.batch_handed(stream)
        return handed

    def _on_our_thread(self) -> bool:
        return threading.get_ident() == self._tracker.calls.thread and self._tracker.attached

    def _out_of_sight(self) -> AbstractContextManager[None]:
        return self._tracker.bus.paused() if self._on_our_thread() else nullcontext()
