"""The norm of each gradient of an update, from one pass over them that all plugins share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opwatch.gpu.readout import Readout
from opwatch.scan.reference import finite_norms, squares_of
from opwatch.scan.table import TablePlan


class GradientNorms:
    """The norms of this rank's gradients, as the optimizer is about to get them."""

    def __init__(self, parameters: list[Tensor], plan: TablePlan) -> None:
        #: The parameters that have a gradient.
        self.parameters = parameters
        values = plan.values
        device = next((each.device for each in values if each.numel()), torch.device("cpu"))
        #: The sum of squares of each gradient, in float64 on their device.
        self.squares: Tensor
        #: Whether any gradient holds a NaN or an infinity, as a flag for `step.check`.
        self.any_nonfinite: Tensor | bool
        self.squares, self.any_nonfinite = _on_device(device, len(values))
        for rows in plan.on_gpus:
            if rows.device == device.index:
                rows.add_squares(self.squares.data_ptr(), self.any_nonfinite.data_ptr())
            else:
                squares, flag = _on_device(torch.device("cuda", rows.device), len(values))
                rows.add_squares(squares.data_ptr(), flag.data_ptr())
                self._add(slice(None), squares, flag)
        if plan.others:
            self._add_others(plan.others, [values[at] for at in plan.others])
        if not self.squares.is_cuda:
            self.any_nonfinite = bool(self.any_nonfinite)
        self._readout: Readout | None = None

    def start_reading(self) -> None:
        """Start the copy to the host, so that `wait()` will not wait for later work."""
        self._readout = self._readout or Readout.of(self.squares)

    def wait(self) -> list[float]:
        """The L2 norm of each gradient."""
        self.start_reading()
        assert self._readout is not None
        return [math.sqrt(each) for each in self._readout.wait().tolist()]

    def _add_others(self, positions: list[int], tensors: Sequence[Tensor]) -> None:
        device = self.squares.device
        if (norms := finite_norms(tensors)) is not None:
            squares, flags = norms.double().square(), []
        else:
            found = [squares_of(tensor) for tensor in tensors]
            squares = torch.stack([each.to(device) for each, _ in found])
            flags = [flag.to(device) for _, flag in found if flag is not None]
        index = torch.tensor(positions, device="cpu").to(device, non_blocking=True)
        self._add(index, squares, torch.stack(flags).any() if flags else None)

    def _add(self, where: slice | Tensor, squares: Tensor, flag: Tensor | None) -> None:
        assert isinstance(self.any_nonfinite, Tensor)
        self.squares[where] += squares.to(self.squares.device)
        if flag is not None:
            self.any_nonfinite.clamp_(min=flag.to(self.any_nonfinite))


def _on_device(device: torch.device, count: int) -> tuple[Tensor, Tensor]:
    """Zeroed sums and a zeroed flag, from one allocation."""
    memory = torch.zeros(count + 1, dtype=torch.float64, device=device)
    return memory[:count], memory.view(torch.float32)[2 * count]
