"""Keeps the memory of a step from growing with its accumulated passes."""

from __future__ import annotations

import math
from collections import deque

from torch import Tensor

from opwatch import _torch
from opwatch.steps.passes import Pass
from opwatch.steps.step import StepRecord
from opwatch.tensors.tree import tensors_in

#: What the earlier passes of a step may keep alive for a rerun.
MAX_KEPT_BYTES = 256 * 2**20


class Retention:
    """Releases the oldest passes of one step, but not its first with a non-finite loss."""

    def __init__(self, record: StepRecord, max_bytes: int, releases_batches: bool) -> None:
        self._record, self._max_bytes = record, max_bytes
        self._releases_batches = releases_batches
        self._kept: deque[tuple[Pass, int]] = deque()
        self._bytes = self._counted = 0
        self._has_bad_pass = False

    def trim(self, current: Pass) -> None:
        """`current` has begun, so the passes before it are complete."""
        passes = [each for each in self._record.passes[self._counted :] if each is not current]
        for each in passes:
            self._kept.append((each, size := self._size_of(each)))
            self._bytes += size
        self._counted += len(passes)
        # A loss that is still on its way from the GPU is not waited for.
        while self._bytes > self._max_bytes and self._kept[0][0].loss_is_read:
            oldest, size = self._kept.popleft()
            self._bytes -= size
            if self._has_bad_pass or math.isfinite(oldest.loss_value() or 0):
                self._release(oldest, current)
            else:
                self._has_bad_pass = True

    def _size_of(self, of_pass: Pass) -> int:
        tensors = of_pass.recording.inputs()
        if self._releases_batches and of_pass.batch is not None:
            tensors += [tensor for _, tensor in tensors_in(of_pass.batch.data)]
        return sum(map(_bytes_of, {id(tensor): tensor for tensor in tensors}.values()))

    def _release(self, oldest: Pass, current: Pass) -> None:
        batch = oldest.batch
        in_use = batch is current.batch or any(each.batch is batch for each, _ in self._kept)
        if self._releases_batches and not in_use:
            fetched = next((each for each in self._record.batches if each.batch is batch), None)
            if fetched is not None:
                fetched.release()
                for each in self._record.passes:
                    if each.batch is batch:
                        each.release(fetched.batch)
                return
        oldest.release(batch)


def _bytes_of(tensor: Tensor) -> int:
    stored = _torch.stored_values(tensor)
    return 0 if stored is None else stored.numel() * stored.element_size()
