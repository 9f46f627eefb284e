"""Keeps the ranks in step when a plugin that agrees with its peers is disabled on only some."""

from __future__ import annotations

from collections.abc import Callable

from opwatch.distributed.agreement import Agreement
from opwatch.distributed.groups import is_distributed
from opwatch.distributed.roll_call import RollCall
from opwatch.errors import DroppedElsewhere
from opwatch.hosting.guard import Guard
from opwatch.hosting.host import Host
from opwatch.steps.checks import Seat


class Quorum:
    """Such a plugin is disabled on all ranks, at the next point where they would have met.

    An update's flags travel with one that says whether their plugin has failed. Any other meeting
    is rare, and begins with a roll call.
    """

    #: How many monitors of this process have seen ranks update together. Every rank counts alike.
    tied_runs = 0

    def __init__(self, host: Host, agreement: Agreement, launch_round: Callable[[], int]) -> None:
        self._host, self._agreement, self._number = host, agreement, Quorum.tied_runs
        self._roll_call = RollCall(lambda: f"{launch_round()}-{self._number}")
        self._seated: list[Guard] = []  # the same on all ranks
        self._excused: set[str] = set()

    def announce_failures(self) -> None:
        """A plugin may have failed before there was a process group, so any step calls this."""
        if self._host.any_failed and is_distributed():
            for key in self._host.failures.keys() - self._excused:
                self._excused.add(key)
                self._roll_call.excuse(key)

    def meet(self, guard: Guard | None) -> None:
        """Before a plugin waits for its peers, or does what they must all do."""
        if guard is None or not guard.optional or not self._agreement.is_answered():
            return
        if not self._roll_call.all_present(guard.key, self._agreement.ranks):
            raise DroppedElsewhere

    def seat(self, guard: Guard | None) -> None:
        """Before a plugin adds a flag to those of an update."""
        if guard is not None and guard.optional and guard not in self._seated:
            self.meet(guard)
            if self._agreement.is_tied:
                self._seated.append(guard)

    def seats(self) -> list[Seat]:
        """For the update in hand."""
        if not self._agreement.is_tied:
            return []
        Quorum.tied_runs = self._number + 1
        return [Seat(each, each.failure is not None, self._vacate) for each in self._seated]

    def _vacate(self, guard: Guard) -> None:
        self._seated.remove(guard)
        guard.failed("before_update", DroppedElsewhere())
