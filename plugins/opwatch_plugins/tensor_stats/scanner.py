"""Scan tensors as they come, and read the results of a whole step later, in order."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from opwatch.plugin import Context, Readout, Slots
from opwatch_plugins.tensor_stats import reference, row
from opwatch_plugins.tensor_stats.kernel import Launcher

_HOST = -1  # what `get_device()` gives off the GPU


class Scanned(NamedTuple):
    """What a record is about."""

    name: str
    kind: str
    call: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    numel: int  # the real numbers that were read
    device: int
    row: int  # among its device's rows, of which a launch that failed leaves one unused


@dataclass(frozen=True)
class Scans:
    """Scans in execution order, whose rows may still be on their way from the GPUs."""

    sources: list[Scanned]
    width: int
    on_host: list[NDArray[np.int64]]
    readouts: dict[int, Readout]

    def ready(self) -> bool:
        return all(readout.ready() for readout in self.readouts.values())

    def rows(self) -> NDArray[np.int64]:
        """Waits."""
        rows = np.empty((len(self.sources), self.width), np.int64)
        devices = np.array([source.device for source in self.sources])
        numbers = np.array([source.row for source in self.sources])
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
        self._sources: list[Scanned] = []
        self._on_host: list[NDArray[np.int64]] = []
        self._lock = threading.Lock()  # backward runs on a thread for each GPU

    def __len__(self) -> int:
        return len(self._sources)

    def add(
        self, name: str, kind: str, call: int, tensor: torch.Tensor, values: torch.Tensor
    ) -> None:
        """`values` is `plain_tensor(tensor)`."""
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
                launcher.scan(values, slots)
            self._sources.append(Scanned(name, kind, call, dtype, shape, size, device, number))

    def collect(self) -> Scans:
        """Everything since the last call. Never waits."""
        with self._lock:
            sources, on_host, self._sources, self._on_host = self._sources, self._on_host, [], []
            devices = {source.device for source in sources} - {_HOST}
            readouts = {}
            for device in devices:
                slots, launcher = self._gpus[device]
                readouts[device], launcher.rows_taken = slots.collect(), 0
        return Scans(sources, self._width, on_host, readouts)

    def _open(self, device: torch.device) -> tuple[Slots, Launcher]:
        launcher = Launcher(device, *self._extras, self._context.empty)
        self._gpus[device.index] = self._context.slots(device, self._width), launcher
        return self._gpus[device.index]
