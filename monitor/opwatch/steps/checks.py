"""Joins the flags that plugins raise before an update, so that the ranks agree on them once."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from opwatch.distributed.agreement import Agreement
from opwatch.gpu.readout import Readout

Flag = Tensor | bool
Decide = Callable[[bool], None]


class Checks:
    """Takes flags with `add`, then `join`s them, and then lets each plugin `decide`."""

    def __init__(self, agreement: Agreement) -> None:
        #: After `join`, a float32 scalar on a GPU that says whether any flag is raised, or None.
        self.on_gpu: Tensor | None = None
        self._agreement = agreement
        self._flags: list[Flag] = []
        self._callbacks: list[Decide] = []
        self._answers: list[Readout | bool] = []

    def __bool__(self) -> bool:
        return bool(self._flags)

    def add(self, flag: Flag, decide: Decide) -> None:
        self._flags.append(flag)
        self._callbacks.append(decide)

    def join(self) -> None:
        """One collective, if the ranks are tied, and no wait for a GPU."""
        flags = self._agreement.any(self._flags)
        on_gpu = [flag for flag in flags if is_on_gpu(flag)]
        self._answers = [Readout.of(flag) if is_on_gpu(flag) else bool(flag) for flag in flags]  # type: ignore[arg-type]
        if on_gpu and not any(answer is True for answer in self._answers):
            self.on_gpu = _any_of(on_gpu)  # type: ignore[arg-type]

    def wait(self) -> list[bool]:
        return [each if isinstance(each, bool) else bool(each.wait()) for each in self._answers]

    def decide(self, raised: list[bool]) -> None:
        for callback, is_raised in zip(self._callbacks, raised, strict=True):
            callback(is_raised)


def is_on_gpu(flag: Flag) -> bool:
    return isinstance(flag, Tensor) and flag.is_cuda


def _any_of(flags: list[Tensor]) -> Tensor:
    joined = flags[0]
    for flag in flags[1:]:
        joined = torch.maximum(joined, flag.to(joined.device))
    return joined
