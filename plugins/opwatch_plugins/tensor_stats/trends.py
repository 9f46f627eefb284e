"""Early warnings about one number that is followed from step to step."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median

FIRST = 5  # readings that stand for the start of the run


@dataclass(frozen=True)
class Symptom:
    kind: str
    message: str
    names: list[str] = field(default_factory=list)
    value: float | None = None
    expected: float | None = None


class Trend:
    def __init__(self, memory: int) -> None:
        self.first: list[float] = []
        self._recent: deque[float] = deque(maxlen=memory)


class LossTrend(Trend):
    """A spike stands out from the noise, from earlier jumps, and on the scale of the whole run."""

    def __init__(self) -> None:
        super().__init__(memory=20)
        self._rises: deque[float] = deque(maxlen=200)
        self._spiking = False

    @property
    def converged(self) -> bool:
        """The loss has fallen so far that tiny gradients are to be expected."""
        if not (self.first and self._recent):
            return False
        return self._recent[-1] < 0.1 * abs(median(self.first))

    def see(self, loss: float) -> Symptom | None:
        if not math.isfinite(loss):  # nan_check's business
            return None
        symptom, was_spiking, self._spiking = None, self._spiking, False
        if len(self.first) < FIRST:
            self.first.append(loss)
        if self._recent:
            usual = median(self._recent)
            rise = loss - usual
            if len(self._recent) >= FIRST and rise > self._limit(usual):
                self._spiking = True
                rise /= 4  # so that another spike of this size is reported as well
                if not was_spiking:
                    message = f"the loss jumped to {loss:.4g} from about {usual:.4g}"
                    symptom = Symptom("loss_spike", message, ["loss"], loss, usual)
            self._rises.append(rise)
        self._recent.append(loss)
        return symptom

    def _limit(self, usual: float) -> float:
        recent = self._recent
        # From one step to the next, so that a loss that is falling fast does not count as noisy.
        noise = fmean(abs(a - b) for a, b in pairwise(recent))
        # Little is known of the noise after a few steps.
        caution = 1 + 4 * (1 - len(recent) / 20)
        return max(
            8 * noise * caution,
            0.25 * abs(usual) * caution,
            0.1 * abs(median(self.first)),
            2 * max(self._rises),
        )


class NormTrend(Trend):
    """The norm of all gradients explodes when it is far above both its past and its start."""

    def __init__(self) -> None:
        super().__init__(memory=50)
        self._exploding = False

    def see(self, norm: float, largest: str) -> Symptom | None:
        symptom, was_exploding = None, self._exploding
        if self.first and len(self._recent) >= 3:
            usual = median(self._recent)
            self._exploding = norm > max(20 * usual, 10 * median(self.first))
            if self._exploding and not was_exploding:
                message = (
                    f"the gradient norm rose to {norm:.4g} from about {usual:.4g}; "
                    f"{largest} is the largest"
                )
                symptom = Symptom("exploding_gradients", message, [largest], norm, usual)
        if 0 < norm < math.inf:
            self._recent.append(norm)
            if len(self.first) < FIRST:
                self.first.append(norm)
        return symptom
