"""A number on its way from a GPU to the host."""

from __future__ import annotations

import torch

from opwatch.gpu.readout import Readout


class Reading:
    """Waits for the work queued before it was made, but not for what was queued after."""

    def __init__(self, scalar: torch.Tensor) -> None:
        self._readout = Readout.of(scalar)

    def ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> float:
        return float(self._readout.wait().item().real)
