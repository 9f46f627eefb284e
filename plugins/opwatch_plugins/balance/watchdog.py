"""Free a rank that waits in the model's own collectives for one that has left the loop."""

from __future__ import annotations

import threading
import time

import torch.distributed as dist

from opwatch.plugin import Context
from opwatch_plugins.balance.link import Link, left_early, sever


class Watchdog:
    """A rank that leaves after a hand-over strands the others in DDP's or FSDP's collectives.

    Those never come back to the plugin, so a thread breaks the groups that they wait on. It acts
    only when half of `timeout` has passed on one batch, whose step the other rank never ended.
    """

    def __init__(self, context: Context, link: Link) -> None:
        self._context, self._link = context, link
        self._busy: tuple[int, int, float] | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="opwatch-balance", daemon=True)
        self.verdict: str | None = None
        self._thread.start()

    def busy(self, loop: int, steps: int) -> None:
        self._busy = loop, steps, time.monotonic()

    def idle(self) -> None:
        self._busy = None

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def release_others(self) -> None:
        """Break the model's groups, which ends the waits of all ranks in them."""
        for group in (self._context.data_group, dist.group.WORLD):
            if group is not None:
                sever(group)

    def _run(self) -> None:
        while not self._stopped.wait(self._link.timeout / 8):
            busy = self._busy
            if busy is None or time.monotonic() - busy[2] < self._link.timeout / 2:
                continue
            notice = self._link.departure(busy[0])
            if notice is not None and notice["steps"] <= busy[1] and self._busy is busy:
                self.verdict = left_early(notice["rank"])
                self._context.log.error("balance_stranded", message=self.verdict)
                self.release_others()
                return
