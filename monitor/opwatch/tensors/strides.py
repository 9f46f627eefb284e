"""Plans a kernel's way through strided memory, with as few axes as possible."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple


class Axis(NamedTuple):
    size: int
    stride: int  # between neighbours in memory
    step: int  # between the same neighbours in the tensor's row-major order


@lru_cache(maxsize=4096)
def merged_axes(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    memory_order: bool = False,
    positions: bool = True,
) -> tuple[Axis, ...]:
    """The fewest axes that reach each element once, innermost first. There is at least one.

    Each has a `size`, a `stride` in memory and a `step` in row-major positions. `memory_order`
    sorts them by stride. `positions=False` merges more of them, and makes `step` meaningless.
    """
    axes = [
        Axis(size, stride, math.prod(shape[at + 1 :]))
        for at, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if size != 1
    ][::-1]
    if memory_order:  # Expanded axes go outermost, where they break no run of adjacent elements.
        axes.sort(key=lambda axis: (axis.stride == 0, axis.stride, axis.step))
    merged = axes[:1] or [Axis(1, 1, 1)]
    for axis in axes[1:]:
        inner = merged[-1]
        keeps_order = not positions or axis.step == inner.size * inner.step
        if axis.stride == inner.size * inner.stride and keeps_order:
            merged[-1] = inner._replace(size=inner.size * axis.size)
        else:
            merged.append(axis)
    return tuple(merged)
