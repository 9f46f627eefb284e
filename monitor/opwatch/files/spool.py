"""Bulk output for plugins: a writer thread with a bounded queue, and a cap on bytes."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from opwatch.errors import OpwatchError


class Spool:
    """Runs jobs in order on a thread, and calls `flush` within `flush_seconds` of each."""

    def __init__(self, flush: Callable[[], None], flush_seconds: float, max_bytes: int) -> None:
        #: The first exception. It ends the work for good, and later jobs are ignored.
        self.error: BaseException | None = None
        self._flush, self._max_bytes = flush, max_bytes
        self._seconds = min(flush_seconds, threading.TIMEOUT_MAX / 2)  # no wait may be infinite
        self._jobs: deque[tuple[Callable[[], None], int, float]] = deque()  # the running one too
        self._bytes, self._closing = 0, False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="opwatch-writer", daemon=True)
        self._thread.start()

    def put(self, job: Callable[[], None], size: int, wait: bool = True) -> bool:
        """Queue a job that holds `size` bytes. If the queue is full, wait or return False.

        The queue is also full while the thread is `flush_seconds` behind, which bounds what a kill
        can lose. An empty queue takes a job of any size.
        """
        with self._changed:
            if self._closing:
                raise OpwatchError("the spool is closed, so it would never run this job")
            while self._jobs and (
                self._bytes + size > self._max_bytes
                or time.monotonic() - self._jobs[0][2] > self._seconds
            ):
                if not wait:
                    return False
                self._changed.wait()
            if self.error is None:
                self._jobs.append((job, size, time.monotonic()))
                self._bytes += size
                self._changed.notify_all()
        return True

    def flush(self) -> None:
        """Return once every job is finished and flushed, or the work has ended in an error."""
        with self._changed:
            if not self._closing:
                self.put(self._flush, 0)
                self._changed.wait_for(lambda: not self._jobs)

    def close(self) -> None:
        """Finish every job, flush, and end the thread. `put` raises from then on."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._wait(None):
                deadline = self._jobs[0][2] + self._seconds
                # After a slow flush the jobs are overdue, and still should share the next one.
                deadline = max(deadline, time.monotonic() + self._seconds / 2)
                self._run_next()
                while (left := deadline - time.monotonic()) > 0 and self._wait(left):
                    self._run_next()
                self._flush()
        except BaseException as error:  # whatever ends the thread must free those who wait
            with self._changed:
                self.error = error.with_traceback(None)  # the frames hold the data
                self._jobs.clear()
                self._changed.notify_all()

    def _wait(self, seconds: float | None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing, seconds)
            return bool(self._jobs)

    def _run_next(self) -> None:
        self._jobs[0][0]()
        with self._changed:
            self._bytes -= self._jobs.popleft()[1]
            self._changed.notify_all()


class Quota:
    """A cap on the size of some files."""

    class Spent(OpwatchError):
        """The error that is raised when the next record does not fit."""

    def __init__(self, left: float = float("inf")) -> None:
        #: The bytes that they may still take.
        self.left = left
