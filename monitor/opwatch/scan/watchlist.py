"""The launches that watch a list of tensors, planned anew only when its form changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from opwatch.scan.alarm import Alarm
from opwatch.scan.kernels import DENSE, JOBS, MAX_ENTRIES, THREADS, fitting_size
from opwatch.scan.layout import FORMATS, TOLERATED_SHIFT, MemoryLayout, layout_of, most_blocks

_FORM = attrgetter("dtype"), Tensor.numel, Tensor.stride, Tensor.get_device


class _DenseLaunch:
    """A job for some dense tensors of one GPU, complete but for its addresses."""

    def __init__(
        self, device: int, layouts: list[tuple[int, MemoryLayout]], tolerated: Sequence[int]
    ) -> None:
        """Each layout comes with its tensor's position in the watched list."""
        size, most = fitting_size(len(layouts)), most_blocks(device)
        self._device, self._kernel, self._job = device, DENSE[size], JOBS[size]()
        self._job.header.entries = len(layouts)
        self._entries: list[tuple[int, Any]] = []
        self._blocks = 0
        for (at, layout), entry in zip(layouts, self._job.entry, strict=False):
            self._blocks += min(layout.tiles, most)
            entry.count, entry.swap, entry.inner = layout.elements, layout.swap, layout.inner
            entry.code = layout.code | tolerated[at] << TOLERATED_SHIFT
            entry.last_block = self._blocks
            self._entries.append((at, entry))

    def run(self, addresses: list[int], alarm: Alarm) -> None:
        for at, entry in self._entries:
            entry.address = addresses[at]
        self._job.header.alarm = alarm.address(self._device)
        self._kernel.launch_struct(self._device, self._blocks, THREADS, self._job)


class Watchlist:
    def __init__(self) -> None:
        self.launches: list[_DenseLaunch] = []
        #: The positions of tensors that are not dense, or not on a GPU.
        self.others: list[int] = []
        self._key: Any = None

    def addresses(self, tensors: Sequence[Tensor], tolerated: Sequence[int]) -> list[int]:
        """Plan for plain tensors. Raises RuntimeError if one has no address or strides."""
        addresses = list(map(Tensor.data_ptr, tensors))
        forms = [list(map(part, tensors)) for part in _FORM]
        key = forms, list(tolerated), 0 in addresses and list(map(bool, addresses))
        if key != self._key:
            self._plan(tensors, tolerated)
            self._key = key
        return addresses

    def _plan(self, tensors: Sequence[Tensor], tolerated: Sequence[int]) -> None:
        self.launches, self.others = [], []
        dense = defaultdict(list)
        for at, tensor in enumerate(tensors):
            if tensor.dtype in FORMATS and tensor.data_ptr():
                layout = layout_of(tensor.dtype, tensor.shape, tensor.stride())
                if tensor.is_cuda and layout.dense and not (tensor.is_neg() or tensor.is_conj()):
                    dense[tensor.get_device()].append((at, layout))
                else:
                    self.others.append(at)
        self.launches = [
            _DenseLaunch(device, layouts[start : start + MAX_ENTRIES], tolerated)
            for device, layouts in dense.items()
            for start in range(0, len(layouts), MAX_ENTRIES)
        ]
