"""Notices, from a thread of its own, that the run has stopped making steps."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import median

RECENT = 50  # steps


class Watchdog:
    """`stalled` gets the seconds of silence and of a usual step, once for each stall."""

    def __init__(
        self, factor: float, least_s: float, stalled: Callable[[float, float], None]
    ) -> None:
        self._factor, self._least, self._stalled = factor, least_s, stalled
        self._durations: deque[float] = deque(maxlen=RECENT)
        self._stepped_at = self._alive_at = time.monotonic()
        self._longest = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="opwatch-stalls", daemon=True)
        self._thread.start()

    def step_ended(self) -> None:
        self.note_activity()
        self._durations.append(self._alive_at - self._stepped_at)
        self._stepped_at = self._alive_at

    def note_activity(self) -> None:
        """A pause that the run has come back from, as for a checkpoint, will come again."""
        before, self._alive_at = self._alive_at, time.monotonic()
        if self._durations:
            self._longest = max(self._longest, self._alive_at - before)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        told = None
        while not self._closed.wait(min(self._least / 4, 5)):
            alive_at, durations = self._alive_at, self._durations.copy()
            if durations and alive_at != told:
                silence, usual = time.monotonic() - alive_at, median(durations)
                if silence > max(self._least, self._factor * usual, 1.5 * self._longest):
                    told = alive_at
                    self._stalled(silence, usual)
