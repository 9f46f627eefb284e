"""Early warnings about one number that is followed from step to step."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import median

from opwatch.plugin import Baseline


@dataclass(frozen=True)
class Symptom:
    kind: str
    message: str
    names: list[str] = field(default_factory=list)
    value: float | None = None
    expected: float | None = None


class Trend:
    """Tells of a spike when it begins."""

    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self._spiking = False

    def _begins_spike(self, value: float) -> bool:
        was_spiking, self._spiking = self._spiking, value > self.baseline.limit()
        self.baseline.add(value, self._spiking)
        return self._spiking and not was_spiking


class LossTrend(Trend):
    def __init__(self) -> None:
        super().__init__(Baseline())
        self._last = math.inf

    @property
    def converged(self) -> bool:
        """The loss has fallen so far that tiny gradients are to be expected."""
        first = self.baseline.first
        return bool(first) and self._last < 0.1 * abs(median(first))

    def see(self, loss: float) -> Symptom | None:
        if not math.isfinite(loss):  # nan_check's business
            return None
        usual, self._last = self.baseline.usual, loss
        if not self._begins_spike(loss):
            return None
        message = f"the loss jumped to {loss:.4g} from about {usual:.4g}"
        return Symptom("loss_spike", message, ["loss"], loss, usual)


class NormTrend(Trend):
    """The norm of all gradients explodes when it is far above both its past and its start."""

    def __init__(self) -> None:
        super().__init__(Baseline(least=20, start_share=10))

    def see(self, norm: float, largest: str) -> Symptom | None:
        usual = self.baseline.usual
        if not (norm > 0 and self._begins_spike(norm)):
            return None
        message = (
            f"the gradient norm rose to {norm:.4g} from about {usual:.4g}; {largest} is the largest"
        )
        return Symptom("exploding_gradients", message, [largest], norm, usual)
