"""Numbers the calls of each module in a step, and knows them again when they are recomputed."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from opwatch import _torch
from opwatch.batches.batch import Batch
from opwatch.taps.checkpoints import CheckpointLog, region


@dataclass(slots=True)
class Call:
    number: int
    batch: Batch | None
    training: bool
    recomputed: bool = False


class Numbering:
    def __init__(self) -> None:
        self._counts: dict[tuple[bool, str], int] = {}
        self._checkpointed: dict[str, CheckpointLog[Call]] = defaultdict(CheckpointLog)

    def restart_evaluation(self) -> None:
        self._counts = {key: n for key, n in self._counts.items() if key[0]}

    def next(self, name: str, batch: Batch | None, training: bool) -> Call:
        number = self._counts.get(key := (training, name), 0)
        self._counts[key] = number + 1
        return Call(number, batch, training)

    def call(self, name: str, batch: Batch | None, training: bool) -> Call:
        """Like `next`, for something that a checkpoint may run again."""
        if _torch.current_node() is not None:
            first = self._checkpointed[name].recall() if name in self._checkpointed else None
            return replace(first or Call(0, batch, True), recomputed=True)
        call = self.next(name, batch, training)
        if training and region() is not None:
            self._checkpointed[name].record(call)
        return call

    def is_checkpointed(self, name: str) -> bool:
        return name in self._checkpointed
