"""What is usual for a number that is read at each step, and what would be a spike of it."""

from __future__ import annotations

import math
from collections import deque
from statistics import fmean, median
from typing import Any

FIRST = 5  # readings that stand for the start of the run
PATIENCE = 5  # spikes in a row, which then are the new level
_RECENT, _NOISE, _MEMORY = 20, 64, 256
_LATEST = 10  # rises that do not yet count as usual, since they may be a spike's beginning
_GRADUAL = 20  # times the usual value
_WIDE = 0.5  # the standard deviation of a logarithm, beyond which readings differ severalfold


class Baseline:
    """A spike stands out from the noise, from earlier rises, and on the scale of the whole run.

    It is at least `least` times the usual value, and above that by `start_share` of the first
    values. Spikes stay out of the baseline unless they last or keep coming.
    """

    def __init__(self, least: float = 1.3, start_share: float = 0.1) -> None:
        #: The run's first five readings.
        self.first: list[float] = []
        self._least, self._start_share = least, start_share
        self._recent = deque[float](maxlen=_RECENT)
        self._noise = deque[float](maxlen=_NOISE)  # changes of the logarithm from step to step
        self._rises = deque[float](maxlen=_MEMORY)  # over the usual value, relative to it
        self._swings = deque[float](maxlen=_MEMORY)  # distances from the usual value
        self._spikes: list[float] = []  # in a row
        self._were_spikes = deque[bool](maxlen=8 * PATIENCE)
        self._since_signed = _MEMORY

    @property
    def usual(self) -> float | None:
        """The median of the last 20 readings, or None before the first."""
        return median(self._recent) if self._recent else None

    @property
    def is_signed(self) -> bool:
        """It crosses or starts at zero, as in reinforcement learning, so ratios mean nothing."""
        usual = self.usual
        return usual is not None and (self._since_signed < _MEMORY or min(self.first) < usual / 50)

    @property
    def noise(self) -> float:
        """The standard deviation of the readings' logarithm, from their changes. 0 at first."""
        return fmean(self._noise) / 1.13 if self._noise else 0.0

    def limit(self, noisier: float = 1.0) -> float:
        """The highest value that is no spike, for a reading that is so much `noisier` than most."""
        usual = self.usual
        if usual is None or len(self._noise) + 1 < FIRST:
            return math.inf
        caution = 1 + 8 / len(self._noise)  # Little is known of the noise after a few steps.
        if self.is_signed:
            return usual + noisier * max(10 * caution * max(self._swings), abs(usual), 1)
        noise = self.noise
        rise = max(
            self._least - 1,
            7 * caution * noise,
            math.expm1(min(4.5 * caution * noise, 50)),
            # A value that has built up over the last steps must go further than one that jumps.
            min(0.6 * self._least * max(list(self._recent)[-3:]) / usual, _GRADUAL) - 1,
            1.5 * max(list(self._rises)[:-_LATEST], default=0),
        )
        share = self._start_share * (10 if noise > _WIDE else 1)
        return usual + noisier * max(rise * usual, share * median(self.first))

    def add(self, value: float, is_spike: bool) -> None:
        """Take the next reading. One that is not finite is passed over."""
        if not math.isfinite(value):
            return
        self._were_spikes.append(is_spike)
        if not is_spike or sum(self._were_spikes) > 2 * PATIENCE:
            self._spikes = []
            self._admit(value)
            return
        self._spikes.append(value)
        if len(self._spikes) == PATIENCE:
            self._recent, self._spikes = deque(self._spikes, _RECENT), []

    def _admit(self, value: float) -> None:
        if len(self.first) < FIRST:
            self.first.append(value)
        self._since_signed = self._since_signed + 1 if value > 0 else 0
        if (usual := self.usual) is not None:
            last = self._recent[-1]
            self._noise.append(abs(math.log(value) - math.log(last)) if min(value, last) > 0 else 0)
            self._rises.append(value / usual - 1 if usual > 0 else 0)
            self._swings.append(abs(value - usual))
        self._recent.append(value)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, for the state of a plugin."""
        lists = {name: list(values) for name, values in self._lists().items()}
        return lists | {"since_signed": self._since_signed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict()` gave."""
        for name, values in self._lists().items():
            values.clear()
            values.extend(state[name])
        self._since_signed = state["since_signed"]

    def _lists(self) -> dict[str, Any]:
        return {
            "first": self.first,
            "recent": self._recent,
            "noise": self._noise,
            "rises": self._rises,
            "swings": self._swings,
            "spikes": self._spikes,
            "were_spikes": self._were_spikes,
        }
