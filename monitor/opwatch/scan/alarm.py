"""A flag that scans raise, on the host or on a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from opwatch import _torch


class Alarm:
    """A flag that a scan raises. It stays raised until it is cleared."""

    def __init__(self) -> None:
        #: Set this to raise it yourself.
        self.on_host = False
        self._cells: dict[int, Tensor] = {}
        self._addresses: dict[int, int] = {}

    def address(self, device: int) -> int:
        if device not in self._addresses:
            with _torch.no_dispatch(), _torch.no_transforms(), torch.inference_mode(False):
                cell = torch.tensor(0.0, dtype=torch.float32, device=f"cuda:{device}")
            self._cells[device], self._addresses[device] = cell, cell.data_ptr()
        return self._addresses[device]

    @property
    def is_on_gpu(self) -> bool:
        """Whether a GPU may have raised it."""
        return bool(self._cells)

    def either(self, other: Alarm) -> Tensor | bool:
        """Whether one of the two is raised, as a flag for `step.check`. It never waits."""
        cells = [*self._cells.values(), *other._cells.values()]
        if self.on_host or other.on_host or len({cell.device for cell in cells}) != 1:
            return self.is_raised() or other.is_raised()
        return torch.maximum(cells[0], cells[-1])

    def is_raised(self) -> bool:
        """Whether it is raised. This waits for the GPU if `is_on_gpu`."""
        with _torch.no_dispatch():
            return self.on_host or any(bool(cell) for cell in self._cells.values())

    def clear(self) -> None:
        """Lower it."""
        self.on_host = False
        with _torch.no_dispatch():
            for cell in self._cells.values():
                cell.zero_()
