"""Describes a tensor's format and memory to the kernels of nonfinite.cu."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from opwatch.gpu.facts import resident_blocks
from opwatch.scan.kernels import MAX_DIMS, THREADS, Strided
from opwatch.tensors.strides import merged_axes

WAVES = 4  # more blocks than fit at once, so that a slow multiprocessor takes fewer
TILE_BYTES = THREADS * 4 * 16
STRIDED_TILE = THREADS * 4  # elements
COMPLEX, NEGATE_REAL, NEGATE_IMAGINARY = 8, 16, 32
TOLERATED_SHIFT = 8

#: Every dtype that can hold a non-finite value.
FORMATS = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float64: 3,
    torch.float8_e5m2: 4,
    torch.float8_e4m3fn: 5,
    torch.float8_e4m3fnuz: 6,
    torch.float8_e5m2fnuz: 6,
    torch.float8_e8m0fnu: 7,
    torch.complex64: 0 | COMPLEX,
    torch.complex32: 1 | COMPLEX,
    torch.complex128: 3 | COMPLEX,
}


def most_blocks(device: int) -> int:
    """The most blocks that one tensor is given."""
    return resident_blocks(device, THREADS) * WAVES


class MemoryLayout(NamedTuple):
    """What the kernels need to know of any tensor with one dtype, shape and strides."""

    elements: int
    code: int
    tiles: int
    dense: bool
    #: Of dense memory, as in an `Entry`.
    swap: int = 0
    inner: int = 0
    #: Of other memory, a `Strided` to copy and complete. None if there are too many dimensions.
    strided: Any = None


@lru_cache(maxsize=4096)
def layout_of(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> MemoryLayout:
    count = math.prod(shape)
    code = FORMATS[dtype] | (shape[0] if shape else 0) << 16
    dims = [(axis.size, axis.stride) for axis in reversed(merged_axes(shape, strides))]
    if (swap := _swap(dims)) is not None:
        return MemoryLayout(count, code, -(-count * dtype.itemsize // TILE_BYTES), True, *swap)
    strided = None
    if len(dims) <= MAX_DIMS:
        strided = Strided(count=count, code=code, dims=len(dims))
        for at, (size, stride) in enumerate(reversed(dims)):
            strided.size[at], strided.stride[at] = size, stride * dtype.itemsize
    return MemoryLayout(count, code, -(-count // STRIDED_TILE), dense=False, strided=strided)


def _swap(dims: list[tuple[int, int]]) -> tuple[int, int] | None:
    """An entry's `swap` and `inner`, if the memory is dense with at most one pair swapped."""
    if _is_row_major(dims):
        return 0, 0
    for at in range(len(dims) - 1):
        (a, _), (b, _) = dims[at : at + 2]
        stored = [*dims[:at], dims[at + 1], dims[at], *dims[at + 2 :]]
        if _is_row_major(stored) and max(a, b) < 1 << 31:
            return a << 32 | b, math.prod(size for size, _ in dims[at + 2 :])
    return None


def _is_row_major(dims: list[tuple[int, int]]) -> bool:
    expected = 1
    for size, stride in reversed(dims):
        if stride != expected:
            return False
        expected *= size
    return True
