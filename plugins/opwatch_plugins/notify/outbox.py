"""Where the alerts of all ranks wait, so that any rank can send them as one message."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLock

from opwatch_plugins.notify.alerts import Alert

LOCK_S = 1.0  # a rank holds it for milliseconds, unless it was killed meanwhile


class Outbox:
    """An alert is a file named by its key, which is renamed when it is taken.

    A single process has no `folder`. One that cannot write there keeps its alerts to itself.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._own: list[Alert] = []
        self._not_before = 0.0

    def put(self, alerts: dict[str, Alert]) -> None:
        with self._locked():
            self._own += [alert for key, alert in alerts.items() if not self._share(key, alert)]

    def not_before(self) -> float:
        """When the next message may go, in `time.time()`."""
        if self._folder is not None:
            with suppress(OSError, ValueError):
                return max(self._not_before, float((self._folder / "not-before").read_text()))
        return self._not_before

    def take(self, now: float, next_at: float) -> list[Alert] | None:
        """None if another message has gone too recently for `now`."""
        with self._locked():
            if self.not_before() > now:
                return None
            alerts, self._own = [*self._own, *self._claim()], []
            if alerts:
                self.hold_until(next_at)
            return alerts

    def hold_until(self, when: float) -> None:
        self._not_before = max(when, self.not_before())
        if self._folder is not None:
            with suppress(OSError):
                (self._folder / "not-before").write_text(str(self._not_before))

    def _share(self, key: str, alert: Alert) -> bool:
        if self._folder is None:
            return False
        path = self._folder / f"{key}.json"
        try:
            if not os.path.lexists(path) and not os.path.lexists(path.with_suffix(".sent")):
                path.write_text(alert.model_dump_json(), encoding="utf-8")
        except OSError:
            with suppress(OSError):
                path.unlink()
            return False
        return True

    def _claim(self) -> Iterator[Alert]:
        for path in () if self._folder is None else sorted(self._folder.glob("*.json")):
            with suppress(OSError, ValueError):
                yield Alert.model_validate_json(path.rename(path.with_suffix(".sent")).read_bytes())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Without the lock, the worst that can happen is a second message."""
        if self._folder is None:
            yield
            return
        lock = SoftFileLock(self._folder / ".busy")
        with suppress(OSError):  # a timeout is one too
            self._folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=LOCK_S)
        try:
            yield
        finally:
            lock.release()
