"""The fields of the event `step`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from opwatch.batches.stream import FetchedBatch
from opwatch.gpu.readout import Readout, ReadoutQueue
from opwatch.steps.clips import TotalNorm
from opwatch.steps.step import Step


class Measured(NamedTuple):
    """Of a step that has ended."""

    timing: dict[str, Any]
    rate: float | Readout | None
    norms: list[TotalNorm]


class StepSummary:
    """A step's time includes fetching its first batch, unless that overlapped the last step."""

    def __init__(self) -> None:
        self._began = self._ended = 0.0
        self._waits: list[float] = []
        self._has_batch = False
        self._rate: float | Readout | None = None
        self._norms: dict[int, TotalNorm] = {}  # by optimizer, since a closure may come again

    def begin(self) -> None:
        self._began, self._waits, self._has_batch = time.perf_counter(), [], False
        self._rate, self._norms = None, {}

    def add_batch(self, fetched: FetchedBatch) -> None:
        if not self._has_batch and fetched.asked_at > self._ended:
            self._began = fetched.asked_at
        self._has_batch = True
        if fetched.wait_s is not None:
            self._waits.append(fetched.wait_s)

    def add_update(self, optimizer: Optimizer | None, norm: TotalNorm | None) -> None:
        if norm is not None:
            self._norms[id(optimizer)] = norm
        if optimizer is not None and self._rate is None:
            rate = next((group.get("lr") for group in optimizer.param_groups), None)
            if isinstance(rate, Tensor):
                self._rate = Readout.of(rate.detach())
            elif isinstance(rate, int | float):
                self._rate = float(rate)

    def end(self) -> None:
        self._ended = time.perf_counter()

    def measured(self) -> Measured:
        waited = sum(self._waits) if self._waits else None
        timing = {"duration_s": time.perf_counter() - self._began, "data_wait_s": waited}
        return Measured(timing, self._rate, list(self._norms.values()))


class StepEvents:
    """Holds an event back while its numbers are on the GPU, so that logging it costs no wait."""

    def __init__(self, log: Callable[..., None]) -> None:
        self._log = log
        self._held = ReadoutQueue[tuple[dict[str, Any], Measured]](limit=2)

    def put(self, step: Step, measured: Measured) -> None:
        fields = {"step": step.index, **measured.timing, **_results_of(step)}
        readouts = [measured.rate, *(each.readout for each in measured.norms)]
        self._held.put((fields, measured), *(r for r in readouts if isinstance(r, Readout)))
        self.flush(wait=False)

    def flush(self, wait: bool = True) -> None:
        for fields, (_, rate, norms) in self._held.take(wait):
            is_known = norms and all(each.is_whole for each in norms)
            norm = math.hypot(*(each.readout.wait().item() for each in norms)) if is_known else None
            lr = rate.wait().item() if isinstance(rate, Readout) else rate
            self._log("step", **fields, lr=lr, grad_norm=norm)


def _results_of(step: Step) -> dict[str, Any]:
    """Passes whose gradients were cleared count only if the step has no others."""
    passes = [each for each in step.passes if not each.dropped] or step.passes
    losses = [value for each in passes if (value := each.loss_value()) is not None]
    return {"loss": sum(losses) if losses else None, "skipped": step.skipped}
