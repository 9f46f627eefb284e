"""Notices a loss that has climbed for good, and works out when it turned and what moved first."""

from __future__ import annotations

import math
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

BLOCK = 10  # readings, whose medians are followed
_WINDOW = 3  # blocks
_MOST_BLOCKS, _LONGEST = 512, 30
_MUTED = 100  # steps
SIGNALS = {
    "lr": "the learning rate",
    "update": "the update's size",
    "grad_norm": "the gradient norm",
}


class Block(NamedTuple):
    step: int
    loss: float
    lr: float | None
    update: float | None
    grad_norm: float | None
    #: How much the loss's other terms weigh beside its main one.
    mix: float | None = None


class Climb(NamedTuple):
    turned_at: int
    lowest: float
    level: float
    #: For each signal that has risen and stayed up: its step, and its value before and now.
    moved: dict[str, tuple[int, float, float]]
    #: It rose at once and has been falling since, as on harder data, or its terms were reweighted.
    is_new_stage: bool
    #: The rate has risen, and the loss is ten times its start, which no moving target excuses.
    is_driven: bool = False


class Divergence:
    """It compares the level with the lowest so far, so no climb is too slow to be seen."""

    def __init__(self) -> None:
        self._readings: list[Block] = []
        self._blocks: list[Block] = []  # older ones are thinned out
        self._count = 0
        self._best: Block | None = None  # with the loss of the window around it
        self._reported: tuple[int, float] | None = None  # the step and level of the last high
        self._is_told = False

    def is_under_way(self, step: int) -> bool:
        """While it is, spikes are a part of it."""
        return self._reported is not None and step < self._reported[0] + _MUTED

    def is_climbing(self, usual: float) -> bool:
        """Whether the level is well up from its lowest, which may turn out to be for good."""
        if self._best is None or self._is_told:
            return False
        is_pushed = (self._blocks[-1].lr or 0) > 1.5 * (self._best.lr or math.inf)
        least = max(abs(self._best.loss) / 2, 0 if is_pushed else 3 * self._noise())
        return usual - self._best.loss > least

    def see(
        self, reading: Block, start: float, is_signed: bool, is_adversarial: bool
    ) -> Climb | None:
        self._readings.append(reading)
        if len(self._readings) < BLOCK:
            return None
        readings, self._readings, self._count = self._readings, [], self._count + 1
        columns = list(zip(*readings, strict=True))[1:]
        self._append(Block(readings[0].step, *map(_median, columns)))  # type: ignore[arg-type]
        blocks = self._blocks
        if len(blocks) < _WINDOW:
            return None
        level = median(each.loss for each in blocks[-_WINDOW:])
        if self._best is None or level <= self._best.loss:
            self._best = blocks[-2]._replace(loss=level)
        lowest = self._best.loss
        if level < lowest + 0.2 * abs(lowest):
            self._is_told = False
            return None
        if self._is_told:
            if self._reported is not None and level > 1.25 * self._reported[1]:
                self._reported = reading.step, level
            return None
        rise = max(0.2 * abs(lowest), 0.1 * (start - lowest), 5 * self._noise())
        if is_signed:
            rise = max(2 * rise, abs(lowest), 1)
        bar = max(self._floor() + rise, 10 * start if is_adversarial else -math.inf)
        # A longer run has longer stretches of harder data, and takes longer to get over a spike.
        lasting = [b.loss for b in blocks[-min(max(self._count // 30, _WINDOW), _LONGEST) :]]
        half = len(lasting) // 2
        is_falling = median(lasting[-half:]) - lowest < 0.95 * (median(lasting[:half]) - lowest)
        if min(lasting) <= bar or is_falling:
            return None
        climb = self._describe(level, start)
        if climb.is_new_stage:
            self.begin_stage()
        else:
            self._is_told, self._reported = True, (reading.step, level)
        return climb

    def begin_stage(self) -> None:
        """The latest climb is no trouble, so the next one is measured from here."""
        self._best, self._blocks = None, self._blocks[-_WINDOW:]
        self._is_told, self._reported = False, None

    def _append(self, block: Block) -> None:
        self._blocks.append(block)
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks[: _MOST_BLOCKS // 2] = self._blocks[: _MOST_BLOCKS // 2 : 2]

    def _at_best(self) -> int:
        assert self._best is not None
        step = self._best.step
        return max(sum(each.step <= step for each in self._blocks) - 1, 0)

    def _noise(self) -> float:
        """From block to block, around the lowest point. The climb itself is noisier."""
        at = self._at_best()
        around = self._blocks[max(at - 4, 0) : at + 12]
        return median(abs(a.loss - b.loss) for a, b in pairwise(around))

    def _floor(self) -> float:
        """A schedule that restarts or cycles brings back the loss that went with its rate."""
        assert self._best is not None
        rate = max(each.lr or 0 for each in self._blocks[-_WINDOW:])
        if rate <= 1.2 * (self._best.lr or 0):
            return self._best.loss
        earlier = reversed(self._blocks[: self._at_best()])
        loss = next((each.loss for each in earlier if (each.lr or 0) >= 0.8 * rate), -math.inf)
        return max(loss, self._best.loss)

    def _describe(self, level: float, start: float) -> Climb:
        assert self._best is not None
        blocks, lowest, at = self._blocks, self._best.loss, self._at_best()
        near = lowest + min(0.1 * (level - lowest), max(2 * self._noise(), 0.1 * abs(lowest)))
        turn = max((n for n in range(at, len(blocks) - 1) if blocks[n].loss <= near), default=at)
        after = [each.loss for each in blocks[turn + 1 :]]
        peak = max(after[:3])
        mixes = self._best.mix or 0, blocks[-1].mix or 0
        is_reweighted = max(mixes) > 1.5 * min(mixes)
        is_new_stage = is_reweighted or (level <= peak < start and after[-1] <= peak)
        since = blocks[max(min(at, turn - 10), 0) :]
        moved = {name: found for name in SIGNALS if (found := _onset(since, name)) is not None}
        ordered = dict(sorted(moved.items(), key=lambda item: item[1][0]))
        is_driven = "lr" in moved and level > 10 * abs(start)
        return Climb(blocks[turn + 1].step, lowest, level, ordered, is_new_stage, is_driven)

    def state_dict(self) -> dict[str, Any]:
        return {
            "readings": [list(each) for each in self._readings],
            "blocks": [list(each) for each in self._blocks],
            "count": self._count,
            "best": self._best and list(self._best),
            "reported": self._reported and list(self._reported),
            "is_told": self._is_told,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._readings = [Block(*each) for each in state["readings"]]
        self._blocks = [Block(*each) for each in state["blocks"]]
        self._best = Block(*state["best"]) if state["best"] else None
        self._reported = tuple(state["reported"]) if state["reported"] else None
        self._count, self._is_told = state["count"], state["is_told"]


def _onset(blocks: list[Block], name: str) -> tuple[int, float, float] | None:
    """The step from which a signal has stayed at one and a half times its lowest, or more."""
    known = [(each.step, value) for each in blocks if (value := getattr(each, name))]
    lowest = min((value for _, value in known), default=0)
    low = [at for at, (_, value) in enumerate(known) if value < 1.5 * lowest]
    if not low or low[-1] == len(known) - 1:
        return None
    return known[low[-1] + 1][0], lowest, known[-1][1]


def _median(values: tuple[float | None, ...]) -> float | None:
    known = [each for each in values if each is not None]
    return median(known) if known else None
