"""The thread that posts. `put` only appends, so no step ever waits for a disk or the network."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from opwatch_plugins.notify.alerts import Alert
from opwatch_plugins.notify.outbox import Outbox
from opwatch_plugins.notify.webhook import Webhook

GATHER_S = 1.0  # for other ranks to add what they have to tell of the same step
PAUSES_S = (1.0, 2.0, 4.0, 8.0)  # before each further try
LONGEST_PAUSE_S = 3600.0
DRAIN_S = 6.0  # that the end of a run may wait
MOST_WAITING = 20  # alerts of one rank in one message


class Sender:
    """Its thread runs only while something waits to be sent."""

    def __init__(
        self,
        webhook: Webhook,
        outbox: Outbox,
        body: Callable[[Sequence[Alert], int], Any],
        interval: float,
        gathers: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._webhook, self._outbox, self._body, self._warn = webhook, outbox, body, warn
        self._interval, self._gather = interval, GATHER_S * gathers
        self._changed = threading.Condition()
        self._new: dict[str, Alert] = {}
        self._waiting = self._left_out = 0  # since the last message
        self._thread: threading.Thread | None = None
        self._drain_until: float | None = None
        self._retry_at = 0.0
        self._warned = False

    def put(self, key: str, alert: Alert) -> None:
        with self._changed:
            if self._waiting >= MOST_WAITING and not alert.is_final:
                self._left_out += 1
                return
            if key in self._new:  # the same rank, so it is about something else
                key = f"{key}-{self._waiting}"
            self._new[key], self._waiting = alert, self._waiting + 1
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="opwatch-notify", daemon=True
                )
                self._thread.start()

    def drain(self) -> None:
        """The run is ending, so send what waits at once. All calls share one limit."""
        with self._changed:
            thread = self._thread
            self._drain_until = until = self._drain_until or time.monotonic() + DRAIN_S
            self._changed.notify()
        if thread is not None:
            thread.join(max(until - time.monotonic(), 0))
            if thread.is_alive():
                self._give_up("the run ended before it had taken the last one")

    def _run(self) -> None:
        while True:
            self._store()
            time.sleep(self._gather)
            alerts, left_out = self._await_turn()
            if alerts:
                self._post(self._body(alerts, left_out))
            with self._changed:
                if not self._new:
                    self._thread = None
                    return

    def _store(self) -> None:
        with self._changed:
            new, self._new = self._new, {}
        if new:
            self._outbox.put(new)

    def _await_turn(self) -> tuple[list[Alert], int]:
        while True:
            self._store()
            is_ending, now = self._drain_until is not None, time.time()
            alerts = self._outbox.take(math.inf if is_ending else now, now + self._interval)
            wait = self._outbox.not_before() - now
            with self._changed:
                if alerts is not None:
                    left_out = self._left_out if alerts else 0
                    self._waiting, self._left_out = len(self._new), self._left_out - left_out
                    return alerts, left_out
                self._changed.wait_for(lambda: self._new or self._drain_until, wait)

    def _post(self, body: Any) -> None:
        for pause in (*PAUSES_S, None):
            if (wait := self._retry_at - time.time()) > LONGEST_PAUSE_S:
                return self._give_up("it has asked for a pause of over an hour")
            time.sleep(max(wait, 0))
            if (failure := self._webhook.post(body)) is None:
                return None
            self._retry_at = time.time() + max(failure.retry_after, pause or 0)
            if failure.retry_after:
                self._outbox.hold_until(self._retry_at)
            if pause is None or not failure.is_passing:
                return self._give_up(failure.why)

    def _give_up(self, why: str) -> None:
        with self._changed:
            warned, self._warned = self._warned, True
        if not warned:
            self._warn(
                f"a message could not be posted to the webhook: {why}. Later ones are still tried, "
                "without another warning"
            )
