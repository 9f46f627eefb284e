"""What a step's records are about. Most steps repeat the last, and share what is derived here."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
#: The fields of a `Source`, as a plain tuple, which is several times quicker to make.
Scanned = tuple[str, str, int, torch.dtype, tuple[int, ...], int, int, int]


class Source(NamedTuple):
    name: str
    kind: str
    call: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    numel: int  # the real numbers that were read
    device: int
    row: int  # among its device's rows, of which a launch that failed leaves one unused


class Sources:
    """In execution order. Do not change its arrays."""

    def __init__(self, scanned: list[Scanned]) -> None:
        self.scanned = scanned
        self._each = each = [Source(*fields) for fields in scanned]
        self.names = np.array([source.name for source in each], object)
        self.numel = np.array([source.numel for source in each])
        self.devices = np.array([source.device for source in each])
        self.rows = np.array([source.row for source in each])
        self.floats = np.array([s.dtype.is_floating_point and s.numel > 0 for s in each], bool)
        self.half = np.array([source.dtype is torch.float16 for source in each], bool)
        self.matrices = np.array([len(source.shape) > 1 for source in each], bool) & self.floats
        self._of: dict[tuple[str, ...], Mask] = {}
        self._arrays: dict[str, pa.Array] = {}

    def __len__(self) -> int:
        return len(self.scanned)

    def of(self, *kinds: str) -> Mask:
        if kinds not in self._of:
            self._of[kinds] = np.array([source.kind in kinds for source in self._each], bool)
        return self._of[kinds]

    @cached_property
    def whole(self) -> Mask:
        """Those that are not a shard."""
        return np.array([each.numel >= math.prod(each.shape) for each in self._each], bool)

    @cached_property
    def results(self) -> Mask:
        """Modules' outputs of several floats. Of those that differ only in `#part`, the first."""
        first: dict[str, str] = {}
        kept: Mask = self.of("module") & self.floats & (self.numel > 1)
        names = self.names[kept].tolist()
        kept[kept.copy()] = [first.setdefault(n.partition("#")[0], n) == n for n in names]
        return kept

    @cached_property
    def columns(self) -> dict[str, list[Any]]:
        return {
            "name": self.names.tolist(),
            "kind": [source.kind for source in self._each],
            "call": [source.call for source in self._each],
            "dtype": [str(source.dtype).removeprefix("torch.") for source in self._each],
            "shape": [list(source.shape) for source in self._each],
            "numel": self.numel.tolist(),
        }

    def arrays(self, schema: pa.Schema) -> dict[str, pa.Array]:
        """`columns`, with the types that `schema` gives them."""
        if not self._arrays:
            self._arrays = {n: pa.array(c, schema.field(n).type) for n, c in self.columns.items()}
        return self._arrays
