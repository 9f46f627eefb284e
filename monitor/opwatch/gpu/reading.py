"""A number on its way from a GPU to the host."""

from __future__ import annotations

import torch


class Reading:
    """Waits for the work queued before it was made, but not for what was queued after."""

    def __init__(self, scalar: torch.Tensor) -> None:
        self._copied: torch.cuda.Event | None = None
        if scalar.is_cuda:
            self._host = scalar.to("cpu", non_blocking=True)  # into pinned memory
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(scalar.device))
        else:
            self._host = scalar.clone()

    def wait(self) -> float:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return float(self._host.item().real)
