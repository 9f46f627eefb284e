"""A plugin's `wrap_batches` iterator, and the way around it if the plugin is disabled."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from weakref import WeakValueDictionary

from opwatch.batches.batch import Batch
from opwatch.hosting.guard import Guard, running

HOOK = "wrap_batches"
Wrap = Callable[[Iterator[Batch], bool | None], Iterator[Batch] | None]


class _Supply:
    """The batches as the plugin gets them. Knows which it has taken and not passed on."""

    def __init__(self, source: Iterator[Batch], tracked: bool) -> None:
        self.error: Exception | None = None  # of the loader, so not the plugin's fault
        self._source, self._tracked = source, tracked
        self._numbers = count()
        # Weak, since a batch that the plugin has let go of was dropped on purpose.
        self._taken: WeakValueDictionary[int, Batch] = WeakValueDictionary()
        self._latest: list[Batch] = []  # taken since it last passed one on
        self._lock = threading.RLock()  # the plugin may fetch on a thread
        self._cut_off = False

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        with self._lock:
            if self._cut_off:
                raise StopIteration
            try:
                batch = next(self._source)
            except StopIteration:
                raise
            except Exception as error:
                self.error = error
                raise
            if self._tracked:
                self._taken[next(self._numbers)] = batch
                self._latest.append(batch)
            return batch

    def passed_on(self, batch: Batch) -> None:
        """A batch of the plugin's own making stands for the oldest that it took."""
        if self._tracked:
            taken = dict(self._taken)
            same = (number for number, each in taken.items() if each is batch)
            self._taken.pop(next(same, min(taken, default=-1)), None)
            self._latest.clear()

    def cut_off(self) -> deque[Batch]:
        """Give the plugin no more, and return those that it still owes."""
        with self._lock:
            self._cut_off = True
            return deque(self._taken.values())


class GuardedBatches:
    def __init__(self, guard: Guard, source: Iterator[Batch]) -> None:
        self.keeps_count = True
        self._guard, self._source = guard, source
        self._supply = _Supply(source, tracked=guard.optional)
        self._wrapped: Iterator[Batch] = self._supply
        self._owed: deque[Batch] | None = None

    def start(self, wrap: Wrap, training: bool | None) -> Iterator[Batch] | None:
        try:
            if (wrapped := wrap(self._supply, training)) is None:
                return None
            self._guard.intervene()
            self._wrapped = iter(wrapped)
            self.keeps_count = getattr(wrapped, "keeps_count", False)
        except Exception as error:
            self._failed(error)
        if not self.keeps_count:
            self._guard.needs_every_rank("decides the number of batches")
        return self

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        if self._guard.failure is None:
            outer = running.set(self._guard)
            try:
                return self._next_of_plugin()
            except StopIteration:
                raise
            except Exception as error:
                self._failed(error)
            finally:
                running.reset(outer)
        if self._owed is None:
            self._owed = self._supply.cut_off()
        return self._owed.popleft() if self._owed else next(self._source)

    def close(self) -> None:
        self._guard.call(HOOK, getattr(self._wrapped, "close", bool))

    def _next_of_plugin(self) -> Batch:
        batch = next(self._wrapped)
        if not isinstance(batch, Batch):
            raise TypeError(
                f"its iterator gave a {type(batch).__name__}, not a Batch; see Batch.with_data()"
            )
        self._supply.passed_on(batch)
        return batch

    def _failed(self, error: Exception) -> None:
        upstream, self._supply.error = self._supply.error, None
        if error is upstream:
            raise error
        self._guard.failed(HOOK, error)
        self._owed = self._supply.cut_off()  # now, while the traceback keeps them alive
