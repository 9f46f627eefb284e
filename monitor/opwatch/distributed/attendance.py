"""Finds out, through the job's store, whether other ranks will answer before waiting for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from opwatch import _torch
from opwatch.distributed.groups import is_distributed
from opwatch.distributed.roll_call import post, wait_until

#: How long a rank waits for a sign of the others. The manual states it.
PATIENCE_S = 30.0
# For each default group, how many of this process's monitors have found all their peers.
_meetings: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


class Attendance:
    """Each monitor signs in before its first pass, so before any gradient is shared."""

    def __init__(self, launch_round: Callable[[], int]) -> None:
        self._launch_round = launch_round
        self._world: Any = None  # the default group that it has signed in with
        self._prefix = ""
        self._has_met = self._gave_up = False

    def sign_in(self) -> None:
        if is_distributed() and self._world is not dist.group.WORLD and not self._gave_up:
            self._world, self._has_met = dist.group.WORLD, False
            self._prefix = f"opwatch/{self._launch_round()}/watched/{_meetings.get(self._world, 0)}"
            _torch.default_store().set(self._key(dist.get_rank()), "")

    def sign_out(self) -> None:
        """Otherwise the ranks' next monitors would take this one for their peer."""
        if is_distributed() and self._world is dist.group.WORLD and not self._has_met:
            self._world = None
            post(_torch.default_store().delete_key, self._key(dist.get_rank()))

    def absent(self, ranks: list[int]) -> list[int]:
        """Those that have not signed in after `PATIENCE_S`."""
        self.sign_in()
        store, keys = _torch.default_store(), list(map(self._key, ranks))
        if self._has_met or wait_until(lambda: store.check(keys), PATIENCE_S):
            return []
        if torch.cuda.is_initialized():  # The host may be ahead of a peer that is only slow.
            torch.cuda.synchronize()
        return [rank for rank, key in zip(ranks, keys, strict=True) if not store.check([key])]

    def meet(self, ranks: list[int]) -> list[int]:
        """The same. If there are any, this rank signs out, so that a late one goes on alone too."""
        if absent := self.absent(ranks):
            self.sign_out()
            self._gave_up = True
        elif not self._has_met:
            self._has_met, _meetings[self._world] = True, _meetings.get(self._world, 0) + 1
        return absent

    def _key(self, rank: int) -> str:
        return f"{self._prefix}/{rank}"


def in_words(absent: list[int]) -> str:
    listed = ", ".join(map(str, absent[:8])) + (", ..." if len(absent) > 8 else "")
    return f"ranks {listed} have no monitor" if absent[1:] else f"rank {listed} has no monitor"
