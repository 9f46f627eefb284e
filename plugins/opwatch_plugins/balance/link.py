"""The plugin's own process groups: the two exchanges, and errors that say who is missing."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from opwatch import OpwatchError
from opwatch.plugin import Context, process_groups
from opwatch_plugins.balance.attendance import STORE_GONE, Attendance
from opwatch_plugins.balance.severing import sever, uses_nccl

_FIRST_TABLE = 1 << 16  # bytes for the announcements of all ranks; it grows when they need more
_PREFIX = 8
_POLL = timedelta(seconds=0.2)
ONE_RANK_HINT = "To evaluate on one rank alone, start the loop under torch.no_grad()."


class Link:
    """Sizes and host data go over gloo. CUDA data goes over NCCL if the job uses it."""

    def __init__(self, context: Context, timeout: float) -> None:
        self._context, self.timeout = context, timeout
        self._group = self._connect("gloo")
        self._nccl: dist.ProcessGroup | None = None
        self._uses_nccl = uses_nccl(context.data_group)
        self.rank, self.size = self._group.rank(), self._group.size()
        self.names = dist.get_process_group_ranks(self._group)  # as the user knows the ranks
        self.attendance = Attendance(self._group, timeout / 16)
        self.failure: str | None = None
        self._capacity = max(_FIRST_TABLE // self.size, _PREFIX)
        self._roll_call = min(1.0, timeout / 4)
        self._exchanges = 0

    def gather(self, data: bytes, loop: int) -> list[bytes]:
        """Every rank's `data`. It takes a second round only when one has outgrown the buffer."""
        framed = np.frombuffer(len(data).to_bytes(_PREFIX, "little") + data, np.uint8)
        while True:
            capacity = self._capacity
            mine, table = np.zeros(capacity, np.uint8), np.empty((self.size, capacity), np.uint8)
            mine[: len(framed)] = framed[:capacity]
            self.raise_if_broken()
            rows = list(torch.from_numpy(table))
            self._wait(dist.all_gather(rows, torch.from_numpy(mine), self._group, True), loop)
            ends = (table[:, :_PREFIX].copy().view("<i8")[:, 0] + _PREFIX).tolist()
            if max(ends) <= capacity:
                return [row[_PREFIX:end].tobytes() for row, end in zip(table, ends, strict=True)]
            self._capacity = max(ends) * 3 // 2

    def swap(
        self, buffer: torch.Tensor, sending: Sequence[int], receiving: Sequence[int], loop: int
    ) -> torch.Tensor:
        """Send each rank its run of bytes from `buffer`, and return theirs, in rank order."""
        splits = list(receiving), list(sending)
        received = self.buffer(sum(receiving), buffer.device)
        if buffer.is_cuda and self._uses_nccl:
            self._nccl = self._nccl or self._connect("nccl")
            dist.all_to_all_single(received, buffer, *splits, group=self._nccl)
            return received
        staged = torch.empty_like(received, device="cpu") if buffer.is_cuda else received
        self._wait(dist.all_to_all_single(staged, buffer.cpu(), *splits, self._group, True), loop)
        return received.copy_(staged) if buffer.is_cuda else received

    def buffer(self, size: int, device: torch.device) -> torch.Tensor:
        return self._context.empty((size,), torch.uint8, device, "balance's transfer buffer")

    def leave(self, loop: int, steps: int) -> None:
        """Tell the ranks that go on with `loop` that this one will not. It waits for nobody."""
        self.attendance.leave(loop, self._exchanges, steps)

    def explain_absence(self, loop: int) -> str:
        """Call the roll. The ranks whose wait has failed too answer, and the rest are to blame."""
        self.attendance.answer_roll_call()
        sever([self._group])  # the others that wait in it now fail
        time.sleep(self._roll_call)
        if (absent := self.attendance.absent()) is None:
            return STORE_GONE
        if (departure := self.attendance.departure(loop)) and departure.rank in absent:
            return left_early(departure.rank)
        if (dead := self.attendance.dead()) is not None:
            absent = [dead]
        who = f"rank {', '.join(map(str, absent))}" if absent else "another rank"
        return (
            f"balance: {who} died, or did not come for the next batch within timeout "
            f"({self.timeout:g} s). {ONE_RANK_HINT}"
        )

    def raise_if_broken(self) -> None:
        if self.failure is not None:
            raise OpwatchError(self.failure)

    def _fail(self, message: str) -> OpwatchError:
        """Give up the group: the ranks no longer agree on what comes next in it."""
        self.failure = self.failure or message
        # The host runs ahead of NCCL, whose kernels may still wait and would block the way out.
        sever([self._group, *filter(uses_nccl, process_groups())])
        return OpwatchError(self.failure)

    def _connect(self, backend: str) -> dist.ProcessGroup:
        try:
            limit = timedelta(seconds=self.timeout)
            group: dist.ProcessGroup = self._context.process_group(limit, backend)
        except RuntimeError as error:
            raise OpwatchError(
                f"balance: not every rank began a batches() loop within timeout "
                f"({self.timeout:g} s). {ONE_RANK_HINT}"
            ) from error
        return group

    def _wait(self, work: Any, loop: int) -> None:
        deadline = time.monotonic() + self.timeout - self._roll_call - _POLL.total_seconds()
        while True:
            with suppress(RuntimeError):  # not done yet, or failed: the second wait tells which
                work.wait(_POLL)
            cause = None
            if work.is_completed():
                try:
                    work.wait()
                except RuntimeError as error:
                    cause = error
                else:
                    self._exchanges += 1
                    return
            self.raise_if_broken()
            departure = self.attendance.departure(loop)
            if departure is not None and departure.exchanges <= self._exchanges:
                raise self._fail(left_early(departure.rank)) from cause
            if cause is not None or time.monotonic() > deadline:
                raise self._fail(self.explain_absence(loop)) from cause


def left_early(rank: int) -> str:
    return (
        f"balance: rank {rank} broke out of its batches() loop or raised an error, while this rank "
        "went on. All ranks must leave the loop at the same batch."
    )
