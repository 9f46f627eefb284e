"""Scan tensors as they come, and read the results of a whole step later, in order."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from opwatch.plugin import Context, Readout, Selected, Slots
from opwatch_plugins.tensor_stats import reference, row
from opwatch_plugins.tensor_stats.kernel import Launcher
from opwatch_plugins.tensor_stats.sources import Scanned, Sources

_HOST = -1  # what `get_device()` gives off the GPU


@dataclass(frozen=True)
class Scans:
    """Scans in execution order, whose rows may still be on their way from the GPUs."""

    sources: Sources
    width: int
    on_host: list[NDArray[np.int64]]
    readouts: dict[int, Readout]

    def ready(self) -> bool:
        return all(readout.ready() for readout in self.readouts.values())

    def rows(self) -> NDArray[np.int64]:
        """Waits."""
        rows = np.empty((len(self.sources), self.width), np.int64)
        devices, numbers = self.sources.devices, self.sources.rows
        if self.on_host:
            rows[devices == _HOST] = self.on_host
        for device, readout in self.readouts.items():
            mine = devices == device
            rows[mine] = readout.wait().numpy()[numbers[mine]]
        return rows


class StatsScanner:
    def __init__(self, context: Context, histogram: bool, fingerprint: bool) -> None:
        self._context, self._extras = context, (histogram, fingerprint)
        self._width = row.width(histogram)
        self._gpus: dict[int, tuple[Slots, Launcher]] = {}
        self._scanned: list[Scanned] = []
        self._last = Sources([])
        self._on_host: list[NDArray[np.int64]] = []
        self._lock = threading.Lock()  # backward runs on a thread for each GPU

    def __len__(self) -> int:
        return len(self._scanned)

    def add(
        self, name: str, selected: Selected, tensor: torch.Tensor, values: torch.Tensor
    ) -> None:
        """`values` is `plain_tensor(tensor)`. If another follows, it may wait until `flush`."""
        kind, call = selected.kind, selected.call
        dtype, shape = tensor.dtype, (values if tensor.is_nested else tensor).shape
        shape, size = getattr(tensor, "whole_shape", shape), values.numel()
        device = values.get_device() if size and values.is_cuda else _HOST
        with self._lock:
            if device == _HOST:
                number = len(self._on_host)
                self._on_host.append(reference.scan(values, *self._extras))
            else:
                slots, launcher = self._gpus.get(device) or self._open(values.device)
                number = launcher.rows_taken
                launcher.scan(values, slots, may_wait=selected.followed)
            self._scanned.append((name, kind, call, dtype, shape, size, device, number))

    def flush(self) -> None:
        with self._lock:
            for _, launcher in self._gpus.values():
                launcher.flush()

    def collect(self) -> Scans:
        """Everything since the last call. Never waits."""
        with self._lock:
            scanned, on_host, self._scanned, self._on_host = self._scanned, self._on_host, [], []
            readouts = {}
            for device, (slots, launcher) in self._gpus.items():
                if launcher.rows_taken:
                    launcher.flush()
                    readouts[device], launcher.rows_taken = slots.collect(), 0
        if scanned != self._last.scanned:
            self._last = Sources(scanned)
        return Scans(self._last, self._width, on_host, readouts)

    def _open(self, device: torch.device) -> tuple[Slots, Launcher]:
        launcher = Launcher(device, *self._extras, self._context.empty)
        self._gpus[device.index] = self._context.slots(device, self._width), launcher
        return self._gpus[device.index]
