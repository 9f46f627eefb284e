"""Who has left and who is still alive, kept in the group's store so that nobody has to wait."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")
STORE_GONE = (
    "balance: the process that hosts the job's store, usually rank 0, is cut off, died, or ended "
    "with an error of its own."
)
_SIGNED_OFF = -(1 << 62)  # added to a rank's beats, which then stay negative


@dataclass(frozen=True)
class Departure:
    """A rank left a loop early, after this many exchanges in all and steps in that loop."""

    rank: int
    exchanges: int
    steps: int


class Attendance:
    """The store may go with the rank that hosts it, and then there is nobody to tell or to ask."""

    def __init__(self, group: dist.ProcessGroup, patience: float) -> None:
        self._patience = patience  # seconds for one answer of the store
        self._overdue = threading.Thread()
        self._store, self._names = group.get_group_store(), dist.get_process_group_ranks(group)
        self.name = self._names[group.rank()]
        self.neighbour = self._names[(group.rank() + 1) % group.size()]

    def leave(self, loop: int, exchanges: int, steps: int) -> None:
        self._post(f"left/{loop}", json.dumps(asdict(Departure(self.name, exchanges, steps))))

    def departure(self, loop: int) -> Departure | None:
        """That of the first rank to leave `loop` early, unless that is this one."""
        notice = self._read(f"left/{loop}")
        first = None if notice is None else Departure(**json.loads(notice))
        return first if first is not None and first.rank != self.name else None

    def beat(self) -> int | None:
        """Give a sign of life, and return how many the neighbour has given. None without a store.

        The count is negative once the neighbour has signed off.
        """

        def request() -> int:
            self._store.add(f"balance/beats/{self.name}", 1)
            return self._store.add(f"balance/beats/{self.neighbour}", 0)

        return self._ask(request)

    def sign_off(self) -> None:
        self._call(lambda: self._store.add(f"balance/beats/{self.name}", _SIGNED_OFF))

    def report_dead(self, rank: int) -> None:
        self._post("dead", str(rank))

    def dead(self) -> int | None:
        rank = self._read("dead")
        return None if rank is None else int(rank)

    def answer_roll_call(self) -> None:
        self._post(f"present/{self.name}", "yes")

    def absent(self) -> list[int] | None:
        """The ranks that have not answered the roll call. None without a store."""
        check = self._store.check
        return self._ask(lambda: [n for n in self._names if not check([f"balance/present/{n}"])])

    def _post(self, key: str, text: str) -> None:
        """The first to post under a key wins."""
        self._call(lambda: self._store.compare_set(f"balance/{key}", "", text))

    def _read(self, key: str) -> bytes | None:
        key = f"balance/{key}"
        return self._ask(lambda: self._store.get(key) if self._store.check([key]) else None)

    def _ask(self, request: Callable[[], T]) -> T | None:
        """Questions are repeated all the time, so they must not pile up behind an open one."""
        return None if self._overdue.is_alive() else self._call(request)

    def _call(self, request: Callable[[], T]) -> T | None:
        """On a thread, since a store on a lost machine neither answers nor fails."""
        answers: list[T] = []

        def run() -> None:
            with suppress(RuntimeError):
                answers.append(request())

        thread = threading.Thread(target=run, name="opwatch-balance-store", daemon=True)
        thread.start()
        if not self._overdue.is_alive():
            thread.join(self._patience)
            if thread.is_alive():
                self._overdue = thread
        return answers[0] if answers else None
