"""Tells a sample that stands far out from one in the ordinary tail of the losses."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

EARLY, SETTLED = 128, 512  # samples, after which the spread is roughly known, and known
_MEMORY, _LATEST, _POOL, _FEWEST = 2048, 256, 48, 4
_FOR_SPREAD = 16  # samples
_KNOWN_TAIL, _TAIL_MEMORY = 4096, 16384  # samples
_FULL_COUNT = 64  # tokens; the mean of fewer is noisier
_FEW_TOKENS = 8
_BEYOND_ALL = 30  # times the highest loss so far, which even a power law seldom reaches


class Scores(NamedTuple):
    """Of one step's samples."""

    losses: Floats
    #: The median loss at this point of the run.
    center: float
    #: Each loss less the center, and shrunk if the sample is shorter than most.
    excess: Floats
    #: The logarithm of each one's ratio to the center, after that shrinking.
    logs: Floats
    is_categorical: bool
    is_signed: bool
    #: That of the logarithms in this step alone, if it has enough samples.
    spread: float
    #: The most by which the loss function multiplies a rare class's loss.
    class_weight: float


class Outliers:
    """The limit comes from the spread and the tail of recent samples, each against its own step."""

    def __init__(self) -> None:
        self.seen = 0
        self._pool = deque[Floats]()  # the losses of the last few steps
        self._logs: Floats = np.zeros(0)  # of the samples that were not far out
        self._far = deque[tuple[int, float]](maxlen=_MEMORY)  # `seen` and the logarithm of the rest
        self._start: float | None = None
        self._peak = 0.0  # the largest excess so far, which fades slowly
        self._highest = 0.0  # the largest loss, which fades within some thousand samples
        self._count: float | None = None  # of tokens in a usual sample
        self._since_signed = _MEMORY
        self._spread = self._tail = 0.0
        self._bounded_tail: float | None = None  # for long sequences, once it is known
        self._measured_at = 0

    @property
    def center(self) -> float | None:
        return _median(np.concatenate(self._pool)) if self._pool else None

    def score(
        self, losses: Floats, counts: NDArray[Any], is_categorical: bool, class_weight: float = 1
    ) -> Scores | None:
        """None while there are too few samples for a median."""
        pool = losses if len(losses) >= _POOL // 2 else np.concatenate([*self._pool, losses])
        usual = _median(counts)
        self._count = usual if self._count is None else 0.9 * self._count + 0.1 * usual
        if len(pool) < _FEWEST:
            self._pool.append(losses)
            return None
        center = _median(pool)
        if pool is not losses and len(losses) >= _FEWEST:  # the level may just have jumped
            own = _median(losses)
            center = own if own - center > 0.25 * abs(center) else center
        excess = losses - center
        if counts.min() < (full := min(self._count, _FULL_COUNT)):
            # A short mean is noisier and has a longer tail, and a few tokens can have any loss.
            excess *= np.minimum(counts / full, 1) ** 0.75 * np.minimum(counts / min(full, 8), 1)
        is_signed = bool(center <= 0 or losses.min() < 0)
        logs = np.log1p(np.maximum(excess / center, -0.999)) if center > 0 else 0 * excess
        # This step's own spread is taken from its lower three quarters, as the rest may be bad.
        spread = 1.47 * _quantile(np.sort(logs), 0.75) if len(logs) >= _FOR_SPREAD else 0.0
        return Scores(losses, center, excess, logs, is_categorical, is_signed, spread, class_weight)

    def is_heavy(self, scores: Scores) -> bool:
        """Whether one healthy sample can outweigh its batch."""
        is_wide = self._spread > 1 or self._tail > 5
        return is_wide or scores.class_weight > 5 or self._has_no_ratios(scores)

    def limit(self, scores: Scores, caution: bool = True) -> float:
        """The highest excess that is not far out. `caution` allows for how little has been seen."""
        doubt = 1 + 6 / math.sqrt(self.seen + 1) if caution and self.seen < SETTLED else 1
        early = 4 if caution and self.seen < EARLY else 1
        if self._has_no_ratios(scores):
            if self._start is None or not self._peak:
                return math.inf
            # Twenty nats are the odds of one in half a billion.
            least = (20 if scores.is_categorical else 1) * scores.class_weight
            # A likelihood below zero divides its errors by small variances, so its tail is long.
            is_wide = self._spread > 2 or scores.center < 0
            times = 5 if scores.is_categorical else _BEYOND_ALL / (1 if is_wide else 2)
            return early * doubt * max(times * self._peak, 10 * abs(self._start), least)
        if caution and self.seen < _FOR_SPREAD and not (scores.spread or scores.is_categorical):
            return math.inf  # No spread is known yet, and squared errors differ a hundredfold.
        spread, tail = max(self._spread, scores.spread), self._tail
        if self.knows_tail(scores):
            spread, tail = 2.5 * spread, self._bounded_tail or 0.0
        else:  # The means of many tokens are nearly normal. Wider spreads have longer tails.
            # Among few samples, fewer are far out by chance.
            spread *= min((2.2 if self.seen < SETTLED else 2.6) + 6 * spread, 4.75)
        limit = scores.center * math.expm1(min(doubt * max(spread, tail), 50))
        if self.seen >= SETTLED:  # A wide tail may well be bounded.
            limit = min(limit, _BEYOND_ALL * self._highest)
        return early * max(limit, self.least(scores))

    def knows_tail(self, scores: Scores) -> bool:
        """Whether these are long sequences, of which enough have been seen."""
        is_long = scores.is_categorical and (self._count or 0) >= _FULL_COUNT
        return is_long and self._bounded_tail is not None and not self._has_no_ratios(scores)

    def least(self, scores: Scores) -> float:
        """While a model learns fast, the spread of earlier steps says too little about this one."""
        root = math.sqrt(self._count or 1)
        by_chance = scores.center * min(math.expm1(3.8 / root), 4)
        if scores.is_categorical:  # The losses of single tokens differ by about three nats.
            return scores.class_weight * max(min(by_chance, 14 / root), scores.center / 2, 1)
        # Some errors cannot be learned away, as at a diffusion model's least noisy time steps.
        unlearned = 2 * self._highest - scores.center
        return scores.class_weight * max(by_chance, 2 * scores.center, unlearned)

    def add(self, scores: Scores, far: NDArray[np.bool_]) -> None:
        losses, has_far = scores.losses, bool(far.any())
        self.seen += len(losses)
        self._pool.append(losses)
        while sum(map(len, self._pool)) - len(self._pool[0]) >= _POOL:
            self._pool.popleft()
        self._start = scores.center if self._start is None else self._start
        self._since_signed = 0 if scores.is_signed else self._since_signed + len(losses)
        if has_far:
            self._far.extend((self.seen, each) for each in scores.logs[far].tolist())
        while self._far and self._far[0][0] < self.seen - _MEMORY:
            self._far.popleft()
        ordinary = ~far if has_far and len(self._far) <= self._few() else slice(None)
        self._peak = max(0.999 * self._peak, float(np.abs(scores.excess[ordinary]).max(initial=0)))
        fading = 0.5 ** (min(len(losses), _LATEST) / _MEMORY)
        self._highest = max(fading * self._highest, float(losses[ordinary].max(initial=0)))
        logs = scores.logs[~far] if has_far else scores.logs
        self._logs = np.concatenate([self._logs, logs])[-_TAIL_MEMORY:]
        if has_far or self.seen - self._measured_at >= min(self.seen // 16, SETTLED):
            self._measured_at = self.seen
            self._measure()

    def _few(self) -> int:
        return 8 + min(self.seen, _MEMORY) // 40

    def _measure(self) -> None:
        if not len(self._logs):
            return
        ranked = np.sort(self._logs[-_MEMORY:])
        every = np.sort(np.concatenate([ranked, [each for _, each in self._far]]))
        # The center lags behind a loss that falls, so the median of these may be below zero.
        parts = every, np.sort(self._logs[-_LATEST:])
        self._spread = max(_quantile(e, 0.84) - min(_quantile(e, 0.5), 0) for e in parts)
        self._tail = 0.0
        if len(ranked) >= SETTLED or self._spread > 0.25:
            # From the 90th to the 99th percentile the odds fall tenfold. Go on at that rate.
            high, highest = _quantile(ranked, 0.9), _quantile(ranked, 0.99)
            self._tail = highest + min(1.5 + 4 * self._spread, 4) * (highest - high)
        # If many lie far out, they are a part of the data, such as another source.
        if len(every) > self._few() and (common := every[-self._few()]) > 4 * self._spread:
            self._tail = max(self._tail, float(common) + max(4 * self._spread, 0.4))
            self._bounded_tail = None
        elif len(self._logs) >= _KNOWN_TAIL:
            self._bounded_tail = _bounded_tail(np.sort(self._logs))

    def _has_no_ratios(self, scores: Scores) -> bool:
        """Losses around zero, or a classifier's, whose easy samples' fall towards zero."""
        is_single = scores.is_categorical and (self._count or 0) < _FEW_TOKENS
        return is_single or scores.is_signed or self._since_signed < _MEMORY or self._spread > 2

    def state_dict(self) -> dict[str, Any]:
        return {
            "seen": self.seen,
            "pool": [each.tolist() for each in self._pool],
            "logs": self._logs.tolist(),
            "far": [list(each) for each in self._far],
            "levels": [self._start, self._peak, self._highest, self._count, self._since_signed],
            "measured": [self._measured_at, self._spread, self._tail, self._bounded_tail],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pool, self._logs = deque(map(np.array, state["pool"])), np.array(state["logs"])
        self.seen, self._far = state["seen"], deque(map(tuple, state["far"]), _MEMORY)
        self._start, self._peak, self._highest, self._count, self._since_signed = state["levels"]
        self._measured_at, self._spread, self._tail, self._bounded_tail = state["measured"]


def _bounded_tail(ranked: Floats) -> float:
    """Cross-entropy over many tokens has no power law, so its ratios fall off exponentially.

    This is the logarithm of the ratio that about one sample in 50,000 then reaches.
    """
    tenth, hundredth, thousandth = (math.exp(_quantile(ranked, q)) for q in (0.9, 0.99, 0.999))
    far = hundredth + 2.7 * (hundredth - tenth), thousandth + 1.4 * (thousandth - hundredth)
    return math.log(max(far))


def dominant(scores: Scores) -> NDArray[np.bool_]:
    """The fewest samples that hold most of the loss and lie well apart from the rest, if any."""
    sizes = np.abs(scores.losses)
    order = np.argsort(-sizes)
    ranked, chosen = sizes[order], np.zeros(len(sizes), bool)
    for count in range(1, len(ranked) // 4 + 1):
        if ranked[count - 1] > 3 * ranked[count] and ranked[:count].sum() > ranked.sum() / 2:
            chosen[order[:count]] = True
            break
    return chosen


def _median(values: NDArray[Any]) -> float:
    """Many times quicker than NumPy's for a batch."""
    ranked = np.sort(values)
    return float(ranked[len(ranked) // 2] + ranked[(len(ranked) - 1) // 2]) / 2


def _quantile(ranked: Floats, share: float) -> float:
    return float(ranked[int(share * (len(ranked) - 1))])
