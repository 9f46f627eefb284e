"""Tallies of what quantizing loses, and the `quant_stats` events made from them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch_plugins.fake_quant.scheme import Scheme


class Totals(NamedTuple):
    """A tally: float64 numbers that kernels add to, in this order. Only finite values count."""

    signal: float  # the sum of squared values
    noise: float  # the sum of squared errors
    finite: float
    clipped: float
    flushed: float
    largest_scale: float
    smallest_scale: float


def new_tally(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call of the step may be outside that mode
        tally = torch.zeros(len(Totals._fields), dtype=torch.float64, device=device)
    tally[-1:].fill_(math.inf)
    return tally


@dataclass(slots=True)
class StepTally:
    """One tensor's tally over the calls of a step."""

    name: str
    rule: int
    scheme: Scheme
    tally: Tensor
    calls: int = 0
    elements: int = 0

    def fields(self, totals: Totals) -> dict[str, Any]:
        if totals.noise:
            snr_db = 10 * (math.log10(totals.signal) - math.log10(totals.noise))
        else:
            snr_db = math.inf
        return {
            "name": self.name,
            "rule": self.rule,
            "format": self.scheme.format,
            "bits": self.scheme.width,
            "calls": self.calls,
            "elements": self.elements,
            "nonfinite": self.elements - int(totals.finite),
            "scale": totals.largest_scale,
            "scale_min": totals.smallest_scale,
            "snr_db": snr_db,
            "clipped_fraction": totals.clipped / (totals.finite or 1),
            "flushed_fraction": totals.flushed / (totals.finite or 1),
        }
