"""The way from a loader, through the plugins, to the loop."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from opwatch.batches.batch import Batch
from opwatch.batches.draws import RecentDraws
from opwatch.batches.stream import FetchedBatch, Stream
from opwatch.drivers.driver import Driver
from opwatch.drivers.protocol import Core
from opwatch.errors import OpwatchError


class _Failure:
    """An error on its way to the loop, which may catch it and ask for the next batch."""

    def __init__(self, error: Exception) -> None:
        self.errors = [error]  # taken out, or the traceback would hold itself


class Batches:
    """What `monitor.batches()` returns: an iterator that starts anew once it has run out."""

    def __init__(self, feed: Feed, source: Iterable[Any], training: bool | None) -> None:
        self._feed, self._source, self._training = feed, source, training
        self._turn = threading.RLock()  # Threads may share it, and a generator serves one.
        self._start()

    def __iter__(self) -> Iterator[Any]:
        if self._stream.exhausted:
            self._start()
        return self

    def __next__(self) -> Any:
        with self._turn:
            item = next(self._running)
        if type(item) is _Failure:
            raise item.errors.pop()
        return item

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


class LoaderBatches(Batches):
    """Stands in for a DataLoader's own iterator."""

    def __next__(self) -> Any:
        if self._feed.leaves_loaders or self._feed.is_closed:
            return next(self._source)  # type: ignore[call-overload]
        return super().__next__()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_source"), name)


class Feed:
    def __init__(self, core: Core, driver: Callable[[], Driver]) -> None:
        #: Some plugin decides how many batches there are.
        self.reshapes = False
        #: A trainer reports the batches of its DataLoaders, so they are not handed over here.
        self.leaves_loaders = False
        self.is_closed = False
        self._core, self._driver = core, driver
        self._running: WeakKeyDictionary[Generator[Any], Stream] = WeakKeyDictionary()
        self._overwrites: bool | None = None  # whether the loop overwrites its batches

    def start(self, source: Iterable[Any], stream: Stream) -> Generator[Any]:
        with self._out_of_sight():
            batches = self._as_batches(iter(source), stream.training)
            wrappers = self._core.wrap_batches(batches, stream.training)
        self.reshapes |= not all(getattr(each, "keeps_count", False) for each in wrappers)
        running = self._hand_over([batches, *wrappers], stream)
        self._running[running] = stream
        return running

    def changes_batches(self) -> bool:
        """Whether a plugin would wrap a loop's batches. Some only want to hear of the loop."""
        with self._out_of_sight():
            wrappers = self._core.wrap_batches(iter(()), True)
            for batches in reversed(wrappers):
                getattr(batches, "close", bool)()
        return bool(wrappers)

    def through_plugins(self, source: Iterator[Any]) -> Generator[Batch]:
        """For a trainer, which shows each batch to the plugins itself once it trains on it."""
        with self._out_of_sight():
            chain = [self._as_batches(source, training=True)]
            chain += self._core.wrap_batches(chain[0], True)
        try:
            while True:
                with self._out_of_sight():
                    batch = next(chain[-1], None)
                if batch is None:
                    return
                yield batch
        finally:
            with self._out_of_sight():
                for batches in reversed(chain):
                    getattr(batches, "close", bool)()

    def open_streams(self) -> list[Stream]:
        return [stream for stream in self._running.values() if not stream.closed]

    def step_over(self, fetched: list[FetchedBatch]) -> None:
        """Its batches show whether the loop overwrites them, so that a repeat needs copies."""
        if fetched:
            self._overwrites = self._overwrites or any(each.overwritten for each in fetched)

    def repeat(self, fetched: list[FetchedBatch]) -> None:
        for each in fetched:
            assert each.stream is not None
            each.stream.again.append(each)

    def cancel_repeats(self) -> None:
        for stream in self._running.values():
            stream.again.clear()

    def close(self) -> None:
        self.is_closed = True
        for running in list(self._running):
            if not running.gi_running:  # type: ignore[attr-defined]
                running.close()

    def _as_batches(self, source: Iterator[Any], training: bool | None) -> Iterator[Batch]:
        bus, end, draws = self._core.bus, object(), RecentDraws()

        def fetch() -> Batch | None:
            is_ours = bus.calls.thread.suspended and bus.calls.on_training_thread()
            with bus.suspended.waiting() if is_ours else nullcontext(), draws.listening():
                data = next(source, end)
            if data is end:
                return None
            batch = Batch(data, self._core.layout)
            batch.training, batch.origin = training, draws.origin_of(data)
            return batch

        return iter(fetch, None)  # unlike a generator, it outlives an error

    def _hand_over(self, chain: list[Iterator[Batch]], stream: Stream) -> Generator[Any]:
        try:
            while True:
                try:
                    if (fetched := self._next(chain[-1], stream)) is None:
                        return
                    item = fetched.batch.data
                except OpwatchError:
                    raise
                except Exception as error:
                    item = _Failure(error)
                yield item
        finally:
            stream.closed = True
            with self._out_of_sight():
                for batches in reversed(chain):
                    getattr(batches, "close", bool)()

    def _next(self, batches: Iterator[Batch], stream: Stream) -> FetchedBatch | None:
        core, driver = self._core, self._driver()
        by_loop = core.is_watching and not core.machine.busy
        with self._out_of_sight():
            if by_loop:
                driver.batch_wanted(stream)
            fetched = (
                stream.again.popleft().repeat() if stream.again else self._fetch(batches, stream)
            )
            if fetched is None:
                stream.exhausted = stream.closed = True
            else:
                core.hand_over(fetched.batch)
            driver.batch_fetched(stream, fetched, by_loop)
        return fetched

    def _fetch(self, batches: Iterator[Batch], stream: Stream) -> FetchedBatch | None:
        asked_at = time.perf_counter()
        if (batch := next(batches, None)) is None:
            return None
        batch.training = stream.training
        fetched = FetchedBatch(batch, stream, asked_at)
        if self._core.rewinds and stream.training is not False and not stream.only_evaluated:
            fetched.keep(clone=self._overwrites is not False)
        return fetched

    def _out_of_sight(self) -> AbstractContextManager[None]:
        """Other threads are out of it anyway."""
        bus = self._core.bus
        return bus.suspended() if bus.calls.on_training_thread() else nullcontext()
