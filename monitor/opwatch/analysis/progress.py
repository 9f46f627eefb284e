"""Says on stderr what is being done, once the work has taken two seconds."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

QUIET_SECONDS = 2.0
T = TypeVar("T")


class Progress:
    """Silent, except inside `shown()`."""

    def __init__(self) -> None:
        self.stage("starting")

    def stage(self, doing: str, fraction: Callable[[], float] = lambda: -1) -> None:
        """`fraction` is negative while it is not known."""
        self._stage = doing, fraction

    def over(self, doing: str, items: Sequence[T]) -> Iterator[T]:
        for index, item in enumerate(items):
            self.stage(doing, (index / len(items)).__float__)
            yield item

    @contextmanager
    def shown(self) -> Iterator[Progress]:
        done = threading.Event()
        thread = threading.Thread(target=self._show, args=(done,), daemon=True)
        thread.start()
        try:
            yield self
        finally:
            done.set()
            thread.join()

    def _show(self, done: threading.Event) -> None:
        began, terminal = time.monotonic(), sys.stderr.isatty()
        if done.wait(QUIET_SECONDS):
            return
        while True:
            doing, fraction = self._stage
            share = f" {known:.0%}" if (known := fraction()) >= 0 else ""
            text = f"opwatch: {doing}{share} ({time.monotonic() - began:.0f} s)"
            sys.stderr.write(f"\r{text}\x1b[K" if terminal else f"{text}\n")
            sys.stderr.flush()
            if done.wait(0.2 if terminal else QUIET_SECONDS):
                break
        if terminal:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
