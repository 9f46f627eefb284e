"""What `stats.cu` computes, in PyTorch. CPU tensors are scanned with it."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray

from opwatch_plugins.tensor_stats import row

CHUNK = 1 << 17  # elements at a time, which bounds the memory of the float64 copies
# Where rounding to float16 and to float8 e4m3 gives zero (at or below) or leaves the range.
TINY_16, TINY_8, HUGE_16, HUGE_8 = 2.0**-25, 2.0**-10, 65520.0, 464.0
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def scan(tensor: torch.Tensor, histogram: bool, fingerprint: bool) -> NDArray[np.int64]:
    """The row of a dense tensor of real numbers."""
    words = np.zeros(row.width(histogram), np.int64)
    flat = tensor.detach().reshape(-1)
    count, mean, squares, low, high, digest = 0, 0.0, 0.0, math.inf, -math.inf, 0
    for start in range(0, len(flat), CHUNK):
        chunk = flat[start : start + CHUNK].cpu()  # not every device has float64
        if fingerprint:
            digest += _fingerprint(chunk, start)
        x = chunk.double()
        least, most = map(float, x.aminmax())
        nans = 0
        if not (math.isfinite(least) and math.isfinite(most)):
            nans, x = int(x.isnan().sum()), x[x.isfinite()]
            least, most = map(float, x.aminmax()) if len(x) else (low, high)
        size, nonzero, n = x.abs(), int(x.count_nonzero()), len(x)
        over_16, over_8 = (0, 0)
        if max(-least, most) > HUGE_8:
            over_16, over_8 = _count(size >= HUGE_16), _count(size > HUGE_8)
        flush_16, flush_8 = nonzero - _count(size > TINY_16), nonzero - _count(size > TINY_8)
        counts = (n - nonzero, nans, len(chunk) - n - nans, over_16, flush_16, over_8, flush_8)
        words[row.FIRST_COUNT : row.FIRST_BIN] += counts
        if histogram:
            exponents = size[size > 0].frexp().exponent - 1 - row.LOWEST_EXPONENT
            bins = exponents.clamp(0, row.BINS - 1).bincount(minlength=row.BINS)
            words[row.FIRST_BIN :] += bins.numpy()
        if n:
            pivot = float(x[0])
            moved = x - pivot
            centre = float(moved.mean())
            shift = pivot + centre - mean
            squares += float(moved.sub_(centre).square_().sum())
            squares += count * n / (count + n) * shift * shift
            count += n
            mean += shift * (n / count)
            low, high = min(low, least), max(high, most)
    words[: row.FINGERPRINT].view(np.float64)[:] = low, high, mean, squares
    words[row.FINGERPRINT] = _signed(digest)
    return words


def _count(mask: torch.Tensor) -> int:
    return int(mask.count_nonzero())


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _fingerprint(chunk: torch.Tensor, start: int) -> int:
    """The sum of SplitMix64's outputs, each position's state being offset by the bits there."""
    size = chunk.element_size()
    bits = chunk.view(_INTEGERS[size]).long() & _signed(256**size - 1)
    positions = torch.arange(start + 1, start + 1 + len(chunk), device="cpu")
    z = bits + positions * _signed(0x9E3779B97F4A7C15)
    z = _fold(z, 30) * _signed(0xBF58476D1CE4E5B9)
    z = _fold(z, 27) * _signed(0x94D049BB133111EB)
    return int(_fold(z, 31).sum())


def _fold(z: torch.Tensor, by: int) -> torch.Tensor:
    return z ^ ((z >> by) & ((1 << (64 - by)) - 1))  # the mask makes the shift unsigned
