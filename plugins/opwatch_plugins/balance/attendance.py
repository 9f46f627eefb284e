"""Who has left and who is still alive, kept in the group's store so that nobody has to wait."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass

import torch.distributed as dist

_SIGNED_OFF = -(1 << 62)  # added to a rank's beats, which then stay negative


@dataclass(frozen=True)
class Departure:
    """A rank left a loop early, after this many exchanges in all and steps in that loop."""

    rank: int
    exchanges: int
    steps: int


class Attendance:
    """The store may go with the rank that hosts it, and then there is nobody to tell or to ask."""

    def __init__(self, group: dist.ProcessGroup) -> None:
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
        with suppress(RuntimeError):
            self._store.add(f"balance/beats/{self.name}", 1)
            return self._store.add(f"balance/beats/{self.neighbour}", 0)
        return None

    def sign_off(self) -> None:
        with suppress(RuntimeError):
            self._store.add(f"balance/beats/{self.name}", _SIGNED_OFF)

    def report_dead(self, rank: int) -> None:
        self._post("dead", str(rank))

    def dead(self) -> int | None:
        rank = self._read("dead")
        return None if rank is None else int(rank)

    def answer_roll_call(self) -> None:
        self._post(f"present/{self.name}", "yes")

    def absent(self) -> list[int]:
        with suppress(RuntimeError):
            return [n for n in self._names if not self._store.check([f"balance/present/{n}"])]
        return []

    def _post(self, key: str, text: str) -> None:
        """The first to post under a key wins."""
        with suppress(RuntimeError):
            self._store.compare_set(f"balance/{key}", "", text)

    def _read(self, key: str) -> bytes | None:
        with suppress(RuntimeError):
            if self._store.check([f"balance/{key}"]):
                return self._store.get(f"balance/{key}")
        return None
