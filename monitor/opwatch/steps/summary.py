"""The fields of the event `step`."""

from __future__ import annotations

import time
from typing import Any

from opwatch.batches.stream import FetchedBatch
from opwatch.steps.step import Step


class StepSummary:
    """A step's time includes fetching its first batch, unless that overlapped the last step."""

    def __init__(self) -> None:
        self._began = self._ended = 0.0
        self._waits: list[float] = []
        self._has_batch = False

    def begin(self) -> None:
        self._began, self._waits, self._has_batch = time.perf_counter(), [], False

    def add_batch(self, fetched: FetchedBatch) -> None:
        if not self._has_batch and fetched.asked_at > self._ended:
            self._began = fetched.asked_at
        self._has_batch = True
        if fetched.wait_s is not None:
            self._waits.append(fetched.wait_s)

    def end(self) -> None:
        self._ended = time.perf_counter()

    def timing(self) -> dict[str, Any]:
        waited = sum(self._waits) if self._waits else None
        return {"duration_s": time.perf_counter() - self._began, "data_wait_s": waited}


def results_of(step: Step) -> dict[str, Any]:
    """Passes whose gradients were cleared count only if the step has no others."""
    passes = [each for each in step.passes if not each.dropped] or step.passes
    losses = [value for each in passes if (value := each.loss_value()) is not None]
    return {"loss": sum(losses) if losses else None, "skipped": step.skipped}
