"""Which units have fired: by a kernel on a GPU, and by its PyTorch reference elsewhere."""

from __future__ import annotations

import math
from importlib.resources import files

import torch
from torch import Tensor

from opwatch.plugin import Context, Readout, Slots, resident_blocks

SOURCE = files("opwatch_dead_units").joinpath("fired.cu").read_text()
THREADS = 256

Layer = tuple[str, int]  # a tensor's name, and its number of units


def fired_reference(values: Tensor, axis: int, threshold: float) -> Tensor:
    """A flag for each position along `axis`."""
    quiet = values.float().abs() <= threshold
    return ~quiet.movedim(axis, 0).reshape(values.shape[axis], -1).all(dim=1)


class Fired:
    """Gathers flags over many tensors. The host waits for the GPU only in `take`."""

    def __init__(self, context: Context, axis: int, threshold: float) -> None:
        self._context, self._axis, self._threshold = context, axis, threshold
        self._kernel = context.kernel(SOURCE, "mark_fired")  # compiled at its first launch
        self._flags: dict[Layer, Tensor] = {}
        self._slots: dict[torch.device, Slots] = {}
        self._launched: dict[torch.device, list[Layer]] = {}  # in the order of their rows
        self._arriving: list[tuple[Readout, list[Layer]]] = []

    def add(self, name: str, values: Tensor) -> None:
        layer = name, values.shape[self._axis]
        if values.is_cuda:
            self._launch(layer, values.float().contiguous())
        else:
            self._merge(layer, fired_reference(values, self._axis, self._threshold).cpu())

    def end_step(self) -> None:
        """Start this step's copy to the host, and read the earlier ones that have arrived."""
        while self._arriving and self._arriving[0][0].ready():
            self._read_oldest()
        for device, layers in self._launched.items():
            self._arriving.append((self._slots[device].collect(), layers))
        self._launched = {}

    def take(self) -> dict[Layer, Tensor]:
        """The flags since the last call."""
        self.end_step()
        while self._arriving:
            self._read_oldest()
        flags, self._flags = self._flags, {}
        return flags

    def _launch(self, layer: Layer, values: Tensor) -> None:
        device, size, units = values.device, values.numel(), layer[1]
        if device not in self._slots:
            self._slots[device] = self._context.slots(device, width=1)
        rows = self._slots[device].take(units)  # the address of a zeroed word for each unit
        self._launched.setdefault(device, []).append(layer)
        inner = math.prod(values.shape[self._axis % values.dim() + 1 :])
        blocks = min(math.ceil(size / THREADS), resident_blocks(device.index, THREADS))
        threshold = float(self._threshold)  # an int would be passed as a long long
        self._kernel(device, blocks, THREADS, values, size, units, inner, threshold, rows)

    def _read_oldest(self) -> None:
        readout, layers = self._arriving.pop(0)
        parts = readout.wait()[:, 0].bool().split([units for _, units in layers])
        for layer, flags in zip(layers, parts, strict=True):
            self._merge(layer, flags)

    def _merge(self, layer: Layer, flags: Tensor) -> None:
        self._flags[layer] = flags | self._flags[layer] if layer in self._flags else flags
