"""Joins the flags that plugins raise before an update, so that the ranks agree on them once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch.distributed.agreement import Agreement
from opwatch.gpu.readout import Readout

Flag = Tensor | bool
Decide = Callable[[bool], None]
FLAGS_PER_SEAT = 4


class Seat(NamedTuple):
    """Fixed places in the ranks' message for an owner of flags that may be gone on some ranks."""

    owner: Any
    is_gone: bool
    #: Is given the owner, on every rank, if that is gone on any.
    vacate: Callable[[Any], None]


class Checks:
    """Takes flags with `add`, then `join`s them, and then lets each plugin `decide`."""

    def __init__(self, agreement: Agreement) -> None:
        #: Whether any raised flag is sure to make its plugin withhold the update.
        self.all_withhold = True
        self.seats: Sequence[Seat] = ()
        self._agreement = agreement
        self._flags: list[Flag] = []
        self._owners: list[Any] = []
        self._callbacks: list[Decide] = []
        self._message: list[Flag] = []  # whether each seat is gone, then the flags
        self._places: list[int] = []  # of the flags in that
        self._readout: Readout | None = None  # of its parts that are on a GPU

    def __bool__(self) -> bool:
        return bool(self._flags or self.seats)

    def add(self, flag: Flag, decide: Decide, withholds: bool, owner: Any = None) -> None:
        self._flags.append(flag)
        self._owners.append(owner)
        self._callbacks.append(decide)
        self.all_withhold &= withholds

    def join(self) -> None:
        """One collective, if the ranks are tied, and no wait for a GPU."""
        self._message = list(self._agreement.any(self._lay_out()))
        self._flags = [self._message[at] for at in self._places]
        if on_gpu := _on_gpu(self._message):
            first, *rest = on_gpu
            joined = torch.stack([each.to(first).reshape(()) for each in on_gpu]) if rest else first
            self._readout = Readout.of(joined)

    def any_on(self, device: torch.device) -> Tensor | None:
        """After `join`, whether any is raised, as a float32 scalar. None if the host must say."""
        on_gpu = _on_gpu(self._flags)
        on_host = any(bool(flag) for flag in self._flags if not is_on_gpu(flag))
        if device.type == "cpu":
            return (
                None
                if on_gpu
                else torch.full((), float(on_host), dtype=torch.float32, device=device)
            )
        if on_host or not on_gpu:
            return None
        return reduce(torch.maximum, (f if f.device == device else f.to(device) for f in on_gpu))

    def wait(self) -> list[bool]:
        answers = self._answers()
        return [answers[at] for at in self._places]

    def decide(self, raised: list[bool]) -> None:
        for seat, is_gone in zip(self.seats, self._answers() if self.seats else (), strict=False):
            if is_gone:
                seat.vacate(seat.owner)
        for callback, is_raised in zip(self._callbacks, raised, strict=True):
            callback(is_raised)

    def _lay_out(self) -> list[Flag]:
        count = len(self.seats)
        message: list[Flag] = [seat.is_gone for seat in self.seats]
        message += [False] * (count * FLAGS_PER_SEAT)
        free = {
            seat.owner: list(range(count + at, len(message), count))
            for at, seat in enumerate(self.seats)
        }
        for flag, owner in zip(self._flags, self._owners, strict=True):
            if free.get(owner):
                self._places.append(free[owner].pop())
                message[self._places[-1]] = flag
            else:
                self._places.append(len(message))
                message.append(flag)
        return message

    def _answers(self) -> list[bool]:
        values = self._readout.wait().tolist() if self._readout else []
        read = iter(values if isinstance(values, list) else [values])
        return [bool(next(read) if is_on_gpu(each) else each) for each in self._message]


def is_on_gpu(flag: Flag) -> bool:
    return isinstance(flag, Tensor) and flag.is_cuda


def _on_gpu(flags: list[Flag]) -> list[Tensor]:
    return [flag for flag in flags if isinstance(flag, Tensor) and flag.is_cuda]
