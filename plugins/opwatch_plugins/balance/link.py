"""The plugin's own process groups: the two exchanges, and errors that say who is missing."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from opwatch import OpwatchError
from opwatch.plugin import Context

_FIRST_CAPACITY = 1 << 14
_PREFIX = 8
_POLL = timedelta(seconds=0.2)
_UNUSED_TAG = 0x0BA1A
ONE_RANK_HINT = "To evaluate on one rank alone, start the loop under torch.no_grad()."


class Link:
    """Sizes and host data go over gloo. CUDA data goes over NCCL if the job uses it."""

    def __init__(self, context: Context, timeout: float) -> None:
        self._context, self.timeout = context, timeout
        self._group = self._connect("gloo")
        self._nccl: dist.ProcessGroup | None = None
        self._uses_nccl = "nccl" in dist.get_backend_config(context.data_group)
        self._store = self._group.get_group_store()
        self._capacity, self._roll_call = _FIRST_CAPACITY, min(1.0, timeout / 4)
        self._failure: str | None = None
        self.rank, self.size = self._group.rank(), self._group.size()
        self.names = dist.get_process_group_ranks(self._group)  # as the user knows the ranks
        self.exchanges = 0

    def gather(self, data: bytes, loop: int) -> list[bytes]:
        """Every rank's `data`. It takes a second round only when one has outgrown the buffer."""
        framed = np.frombuffer(len(data).to_bytes(_PREFIX, "little") + data, np.uint8)
        while True:
            capacity = self._capacity
            mine, table = np.zeros(capacity, np.uint8), np.empty((self.size, capacity), np.uint8)
            mine[: len(framed)] = framed[:capacity]
            self._raise_if_broken()
            rows = list(torch.from_numpy(table))
            self._wait(dist.all_gather(rows, torch.from_numpy(mine), self._group, True), loop)
            ends = (table[:, :_PREFIX].copy().view("<i8")[:, 0] + _PREFIX).tolist()
            if max(ends) <= capacity:
                return [row[_PREFIX:end].tobytes() for row, end in zip(table, ends, strict=True)]
            self._capacity = 2 * max(ends)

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
        notice = {"rank": self.names[self.rank], "exchanges": self.exchanges, "steps": steps}
        with suppress(RuntimeError):  # the store went with rank 0, and there is nobody to tell
            self._store.compare_set(f"balance/left/{loop}", "", json.dumps(notice))

    def departure(self, loop: int) -> dict[str, int] | None:
        """The notice of the first rank to leave `loop` early, unless that is this one."""
        key = f"balance/left/{loop}"
        with suppress(RuntimeError):
            if self._store.check([key]):
                notice: dict[str, int] = json.loads(self._store.get(key))
                return None if notice["rank"] == self.names[self.rank] else notice
        return None

    def explain_absence(self, loop: int) -> str:
        """Call the roll. The ranks whose wait has failed too answer, and the rest are to blame."""
        keys = {name: f"balance/present/{name}" for name in self.names}
        absent = []
        with suppress(RuntimeError):
            self._store.set(keys[self.names[self.rank]], "")
            sever(self._group)  # the others that wait in it now fail
            time.sleep(self._roll_call)
            absent = [name for name, key in keys.items() if not self._store.check([key])]
        if (notice := self.departure(loop)) and notice["rank"] in absent:
            return left_early(notice["rank"])
        who = f"rank {', '.join(map(str, absent))}" if absent else "another rank"
        return (
            f"balance: {who} died, or did not come for the next batch within timeout "
            f"({self.timeout:g} s). {ONE_RANK_HINT}"
        )

    def _fail(self, message: str) -> OpwatchError:
        """Give up the group: the ranks no longer agree on what comes next in it."""
        self._failure = message
        sever(self._group)
        return OpwatchError(message)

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

    def _raise_if_broken(self) -> None:
        if self._failure is not None:
            raise OpwatchError(self._failure)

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
                    self.exchanges += 1
                    return
            notice = self.departure(loop)
            if notice is not None and notice["exchanges"] <= self.exchanges:
                raise self._fail(left_early(notice["rank"])) from cause
            if cause is not None or time.monotonic() > deadline:
                raise self._fail(self.explain_absence(loop)) from cause


def left_early(rank: int) -> str:
    return (
        f"balance: rank {rank} broke out of its batches() loop or raised an error, while this rank "
        "went on. All ranks must leave the loop at the same batch."
    )


def sever(group: dist.ProcessGroup) -> None:
    """Make the group's pending and future collectives fail, instead of waiting for ever."""
    backends = dist.get_backend_config(group)
    if "gloo" in backends and group.size() > 1:
        # gloo has no abort, but it closes all connections of a group when a receive times out.
        for peer in range(group.size()):
            if peer != group.rank():
                with suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    if "nccl" in backends:
        group.abort()
