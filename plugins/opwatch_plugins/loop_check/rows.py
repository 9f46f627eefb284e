"""A hash for each row of a batch, made on its device."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from opwatch_plugins.loop_check.probes import values_of

_FLOAT_COLUMNS, _OTHER_COLUMNS = 512, 8192  # tokens may differ in only a few places
MAX_ROWS, _MAX_FIELDS = 1024, 4
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def row_hashes(tensors: Iterable[Tensor]) -> Tensor | None:
    """An int64 for each row of the tensors, which have equally many. Integer sums are exact."""
    readable = [values for each in tensors if (values := values_of(each)).numel() and values.dim()]
    largest = sorted(readable, key=Tensor.numel, reverse=True)[:_MAX_FIELDS]
    total = None
    for values in largest:
        if len(values) != len(largest[0]):  # vmap has hidden an axis of one of them
            continue
        # In the order of memory, so that images with their channels last are not copied.
        axes = sorted(range(1, values.dim()), key=values.stride, reverse=True)
        rows = values[:MAX_ROWS].permute(0, *axes).reshape(min(len(values), MAX_ROWS), -1)
        limit = _FLOAT_COLUMNS if rows.is_floating_point() else _OTHER_COLUMNS
        rows = rows[:, :: (rows.shape[1] // limit) | 1]
        if rows.is_floating_point():
            rows = rows.view(_BITS.get(rows.element_size(), torch.int8))
        part = (rows.long() * _multipliers(rows.shape[1], rows.device)).sum(1)
        if total is None:
            total = part
        elif part.device == total.device:
            total = total * 1_000_003 + part
    return total


@lru_cache(maxsize=16)
def _multipliers(count: int, device: torch.device) -> Tensor:
    """Odd numbers that look random, and draw on no generator."""
    with torch.inference_mode(False):
        mixed = torch.arange(1, count + 1, device=device) * 0x2545F4914F6CDD1D
        return (mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85 | 1
