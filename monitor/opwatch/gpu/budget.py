"""The cap on the device memory that the monitor and its plugins hold."""

from __future__ import annotations

import threading
import weakref
from collections import Counter

import torch

from opwatch import _torch
from opwatch.errors import OpwatchError

MIB = 1 << 20
RESERVE = 0.05  # of a device's total memory, always left to others


def memory_cap(free: int, total: int, fraction: float | None, megabytes: float | None) -> int:
    """Sized from what is free, since the GPU may be shared."""
    available = max(free - int(total * RESERVE), 0)
    if megabytes is not None:
        return min(int(megabytes * MIB), available)
    return int(available * (1.0 if fraction is None else fraction))


class Budget:
    """Counts the tensors that the monitor holds on each GPU, for as long as they live."""

    def __init__(self, fraction: float | None = None, megabytes: float | None = None) -> None:
        self._fraction, self._megabytes = fraction, megabytes
        self._caps: dict[int, int] = {}
        self._held: Counter[int] = Counter()
        self._lock = threading.RLock()

    def empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, purpose: str
    ) -> torch.Tensor:
        """Uninitialised memory, or an error that names `purpose` and the setting to raise."""
        if device.type != "cuda" or (self._fraction is None and self._megabytes is None):
            return _plain_empty(shape, dtype, device)
        size, index = torch.Size(shape).numel() * dtype.itemsize, device.index
        with self._lock:
            if index not in self._caps:
                free, total = torch.cuda.mem_get_info(index)
                self._caps[index] = memory_cap(free, total, self._fraction, self._megabytes)
            if self._held[index] + size > self._caps[index]:
                setting = "memory_fraction" if self._megabytes is None else "memory_mb"
                raise OpwatchError(
                    f"{purpose} needs {size / MIB:.2f} MiB on {device}, but device.{setting} "
                    f"allows the monitor {self._caps[index] / MIB:.2f} MiB and it holds "
                    f"{self._held[index] / MIB:.2f} MiB"
                )
            tensor = _plain_empty(shape, dtype, device)
            self._held[index] += size
        weakref.finalize(tensor.untyped_storage(), self._release, index, size)
        return tensor

    def _release(self, index: int, size: int) -> None:
        with self._lock:
            self._held[index] -= size


def _plain_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that stays usable after the caller's inference mode or transform has ended."""
    with _torch.outside_inference(), _torch.no_transforms():
        return torch.empty(shape, dtype=dtype, device=device)
