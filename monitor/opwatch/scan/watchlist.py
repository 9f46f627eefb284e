"""The launches that watch a list of tensors, planned anew only when its form changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from opwatch.scan.layout import FORMATS, MAX_ENTRIES, TOLERATED_SHIFT, layout_of, most_blocks

_FORM = attrgetter("dtype"), Tensor.numel, Tensor.stride, Tensor.get_device


class Launch(NamedTuple):
    device: int
    positions: list[int]
    entries: list[int]  # with a gap for each address


class Watchlist:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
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
        for device, all_of_them in dense.items():
            for start in range(0, len(all_of_them), MAX_ENTRIES):
                part, entries = all_of_them[start : start + MAX_ENTRIES], list[int]()
                blocks, most = 0, most_blocks(device)
                for at, ((count, code, *swap), _, tiles) in part:
                    blocks += min(tiles, most)
                    entries += 0, count, code | tolerated[at] << TOLERATED_SHIFT, *swap, blocks
                self.launches.append(Launch(device, [at for at, _ in part], entries))
