"""Joins the flags that plugins raise before an update, so that the ranks agree on them once."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from opwatch.distributed.agreement import Agreement
from opwatch.gpu.readout import Readout

Flag = Tensor | bool
Decide = Callable[[bool], None]


class Checks:
    """Takes flags with `add`, then `join`s them, and then lets each plugin `decide`."""

    def __init__(self, agreement: Agreement) -> None:
        #: Whether any raised flag is sure to make its plugin withhold the update.
        self.all_withhold = True
        self._agreement = agreement
        self._flags: list[Flag] = []
        self._callbacks: list[Decide] = []
        self._answers: list[Readout | bool] = []

    def __bool__(self) -> bool:
        return bool(self._flags)

    def add(self, flag: Flag, decide: Decide, withholds: bool) -> None:
        self._flags.append(flag)
        self._callbacks.append(decide)
        self.all_withhold &= withholds

    def join(self) -> None:
        """One collective, if the ranks are tied, and no wait for a GPU."""
        self._flags = list(self._agreement.any(self._flags))
        self._answers = [
            Readout.of(flag) if isinstance(flag, Tensor) and flag.is_cuda else bool(flag)
            for flag in self._flags
        ]

    def any_on(self, device: torch.device) -> Tensor | None:
        """After `join`, whether any is raised, as a float32 scalar. None if the host must say."""
        on_gpu = [flag for flag in self._flags if isinstance(flag, Tensor) and flag.is_cuda]
        on_host = any(answer is True for answer in self._answers)
        if device.type == "cpu":
            return (
                None
                if on_gpu
                else torch.full((), float(on_host), dtype=torch.float32, device=device)
            )
        if on_host or not on_gpu:
            return None
        return reduce(torch.maximum, (flag.to(device) for flag in on_gpu))

    def wait(self) -> list[bool]:
        return [each if isinstance(each, bool) else bool(each.wait()) for each in self._answers]

    def decide(self, raised: list[bool]) -> None:
        for callback, is_raised in zip(self._callbacks, raised, strict=True):
            callback(is_raised)


def is_on_gpu(flag: Flag) -> bool:
    return isinstance(flag, Tensor) and flag.is_cuda
