"""One pass over a loader, and the batches that it has handed to the loop."""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.batches.batch import Batch
from opwatch.tensors.rng import RandomState
from opwatch.tensors.tree import map_tensors, tensors_in


class Current:
    """The batch that the model works on, and whether it trains."""

    def __init__(self) -> None:
        self.batch: Batch | None = None
        self.training = True


class Stream:
    def __init__(self, training: bool | None) -> None:
        self.training = training  # as the loop has said; None if it has not
        self.waiting: deque[FetchedBatch] = deque()  # handed over, not yet used
        self.again: deque[FetchedBatch] = deque()  # to hand over once more
        self.current: FetchedBatch | None = None
        self.closed = self.exhausted = False
        self.had_backward = False  # some batch has had one
        self.left_without_backward = False  # some batch has been
        self.used = False  # a model has been called for some batch
        self.lookahead = 0  # how many batches usually wait
        self.uncertain = False  # which batch is current

    @property
    def trains(self) -> bool:
        return bool(self.had_backward or self.training)

    @property
    def only_evaluated(self) -> bool:
        return self.training is None and self.left_without_backward and not self.had_backward


class FetchedBatch:
    """A batch on its way through the loop. One that a trainer has fetched has no stream."""

    def __init__(self, batch: Batch, stream: Stream | None, asked_at: float | None = None) -> None:
        self.batch, self.stream = batch, stream
        self.asked_at = time.perf_counter() if asked_at is None else asked_at
        self.wait_s = None if asked_at is None else time.perf_counter() - asked_at
        self.is_repeat = False
        #: What the plugins were last told that it is for: True for training. None before that.
        self.shown_as_training: bool | None = None
        self.had_backward = False
        self.with_gradients = torch.is_grad_enabled()  # as the loop asked for it
        # For pairing: its place among all hand-overs, the ids of the modules that were called for
        # it, the newest hand-over at the last of those calls, and whether they were evaluation.
        self.number = self.seen_up_to = -1
        self.callers: set[int] = set()
        self.evaluation = False
        self.labels = batch._labels()
        self._random: RandomState | None = None
        self._kept: Any = None
        self._versions: list[tuple[Tensor, int]] = []
        self._cloned = False

    def is_new(self, training: bool) -> bool:
        """A batch that was taken for an evaluation's is new again if it turns out to train."""
        return self.shown_as_training not in (True, training)

    def keep(self, clone: bool) -> None:
        """Hold what handing it over again needs. The loop may pop its keys or overwrite tensors."""
        self._cloned = clone

        def hold(key: str, tensor: Tensor) -> Tensor:
            self._versions.append((tensor, _torch.tensor_version(tensor)))
            return tensor.detach().clone() if clone and not tensor.requires_grad else tensor

        # A container of the user's may refuse to be rebuilt, and its batch is then not repeated.
        with _torch.outside_inference(), suppress(Exception):
            self._kept = map_tensors(self.batch.data, hold, copy=True)
            self._random = RandomState.now()

    def release(self) -> None:
        """Keep only what says which samples the batch had."""
        whole, layout = self.batch, self.batch.layout
        self.batch = whole.with_data(None)
        self.batch.size, self.batch.origin = whole.size, whole.origin
        self.batch.row_bounds = {} if layout.ragged else whole.row_bounds  # offsets may be on a GPU
        for draw in whole.origin.draws:
            draw.shrink()
        if layout.ragged:  # ids may then depend on other fields
            self.batch.ids, self.batch.contents = whole.ids, whole.contents
        else:
            named = (layout.sample_id, layout.sample_content)
            self.batch.fields = {key: each for key, each in whole.fields.items() if key in named}
        self._random, self._kept, self._versions = None, None, []

    @property
    def overwritten(self) -> bool:
        return any(_torch.tensor_version(tensor) != version for tensor, version in self._versions)

    @property
    def can_repeat(self) -> bool:
        return self._random is not None and (self._cloned or not self.overwritten)

    def repeat(self) -> FetchedBatch:
        """The batch before the loop changed it. The random generators go back to that moment."""
        assert self._random is not None
        self._random.restore()
        again = FetchedBatch(self.batch.with_data(self._kept), self.stream)
        again.is_repeat, again.batch.origin = True, self.batch.origin
        return again

    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in tensors_in(self.batch.data)]
