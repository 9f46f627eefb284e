"""One pass over a loader, and the batches that it has handed to the loop."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.batches.batch import Batch
from opwatch.tensors.rng import RandomState
from opwatch.tensors.tree import map_tensors, tensors_in


class Stream:
    def __init__(self, training: bool | None) -> None:
        self.training = training
        self.waiting: deque[Handed] = deque()  # handed over, not yet used
        self.again: deque[Handed] = deque()  # to hand over once more
        self.current: Handed | None = None
        self.closed = self.exhausted = False
        self.learned = False  # some batch has had a backward
        self.evaluated = False  # some batch has been left without one
        self.used = False
        self.lookahead = 0  # how many batches usually wait
        self.uncertain = False
        self.resting = False  # a trainer is between batches, so no call trains

    @property
    def only_evaluated(self) -> bool:
        return self.training is None and self.evaluated and not self.learned


class Handed:
    def __init__(self, batch: Batch, stream: Stream, number: int, asked_at: float) -> None:
        self.batch, self.stream, self.number, self.asked_at = batch, stream, number, asked_at
        self.learned = self.evaluation = False
        self.announced_as: str | None = None  # to the plugins: "training" or "evaluation"
        self.callers: set[int] = set()  # the ids of the modules that were called for it
        self.seen_up_to = number  # the newest hand-over when the model was last called for it
        self.with_gradients = torch.is_grad_enabled()  # as the loop asked for it
        self.labels = batch._labels()
        self.random: RandomState | None = None
        self._kept: Any = None
        self._versions: list[tuple[Tensor, int]] = []
        self._cloned = False

    def keep(self, clone: bool) -> None:
        """Hold what handing it over again needs. The loop may pop its keys or overwrite tensors."""
        self.random, self._cloned = RandomState.now(), clone

        def hold(key: str, tensor: Tensor) -> Tensor:
            self._versions.append((tensor, _torch.version(tensor)))
            return tensor.detach().clone() if clone and not tensor.requires_grad else tensor

        with _torch.outside_inference():
            self._kept = map_tensors(self.batch.data, hold, copy=True)

    @property
    def overwritten(self) -> bool:
        return any(_torch.version(tensor) != version for tensor, version in self._versions)

    @property
    def can_repeat(self) -> bool:
        return self.random is not None and (self._cloned or not self.overwritten)

    def as_handed_over(self) -> Batch:
        """The batch before the loop changed it, as far as that was kept."""
        if self.random is None:
            return self.batch
        return self.batch.with_data(self._kept)

    def repeat(self, number: int) -> Handed:
        assert self.random is not None
        self.random.restore()
        return Handed(self.as_handed_over(), self.stream, number, time.perf_counter())

    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in tensors_in(self.batch.data)]
