"""Free a rank that waits in the model's own collectives for one that has left or died."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from opwatch.plugin import Context, process_groups
from opwatch_plugins.balance.attendance import STORE_GONE
from opwatch_plugins.balance.link import Link, left_early
from opwatch_plugins.balance.severing import sever

# Ticks are counted, not timed, so that a job that is suspended as a whole can go on.
_TICKS = 16  # in one `timeout`
_PATIENCE = 8  # on one batch, before another rank's departure counts
_SILENCE = 11  # of the neighbour, before it counts as dead


@dataclass(eq=False)
class Position:
    """A hand-over in a balanced loop, and the steps that the loop had ended before it."""

    loop: int
    steps: int


class Watchdog:
    """A rank that is lost after a hand-over strands the others in DDP's or FSDP's collectives.

    Those never come back to the plugin, so a thread breaks the groups that they wait on. A slow
    batch alone is no reason: another rank must have left without ending the step, or be dead.
    """

    def __init__(self, context: Context, link: Link) -> None:
        self.position: Position | None = None
        self._context, self._link, self._attendance = context, link, link.attendance
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="opwatch-balance", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._attendance.sign_off()

    def _run(self) -> None:
        position, beats, stuck, silent = None, None, 0, 0
        while not self._stopped.wait(self._link.timeout / _TICKS):
            before, position = position, self.position
            heard, beats = beats, self._attendance.beat()
            stuck = stuck + 1 if position is not None and position is before else 0
            silent = silent + 1 if stuck and beats == heard and (beats or 0) >= 0 else 0
            if position is None or stuck < _PATIENCE:
                continue
            if silent >= _SILENCE:
                self._attendance.report_dead(self._attendance.neighbour)
            verdict = self._judge(position, store_is_gone=beats is None and silent >= _SILENCE)
            if verdict is not None and self.position is position and self._link.failure is None:
                self._link.failure = verdict
                self._context.log.error("balance_stranded", message=verdict)
                sever(process_groups())
                return

    def _judge(self, position: Position, store_is_gone: bool) -> str | None:
        if store_is_gone:
            return STORE_GONE
        if (dead := self._attendance.dead()) is not None:
            return f"balance: rank {dead} died, or is frozen or cut off: it gives no sign of life."
        departure = self._attendance.departure(position.loop)
        if departure is not None and departure.steps <= position.steps:
            return left_early(departure.rank)
        return None
