"""The random numbers of stochastic rounding. `Noise` in quantize.cu gives the same bits.

A *stream* is an int64 tensor that counts calls. Each call takes a *seed* from it, and an element's
number is a hash of that seed and of its place in memory. So a call can be repeated from its seed,
and PyTorch's generators are never used.
"""

from __future__ import annotations

import torch
import xxhash
from torch import Tensor

_WORD = 0xFFFFFFFF
# Four adjacent elements share a hash, and each multiplies it by its own power of this number.
_MULTIPLIER = 0x2C9277B5


def key_of(identity: str) -> int:
    """A number that sets one stream apart from the others, and leaves room to count from it."""
    return xxhash.xxh3_64_intdigest(identity.encode()) >> 2


def moved(stream: Tensor, device: torch.device) -> Tensor:
    if stream.device == device:
        return stream
    with torch.inference_mode(False):  # the stream outlives the mode of this call
        return stream.to(device)


def next_seed(stream: Tensor, key: int) -> Tensor:
    """Advance `stream` in place."""
    return stream.add_(1) + key


def uniform(seed: Tensor, count: int) -> Tensor:
    """`count` float32 multiples of 2^-23, from 0 up to but not including 1."""
    mixed = _split_mix(seed)
    quads = torch.arange((count + 3) // 4, device=seed.device)
    hashed = (quads * 0x61C88647 + mixed) & _WORD
    hashed = (hashed ^ hashed >> 16) * 0x21F0AAAD & _WORD
    hashed = (hashed ^ hashed >> 15 ^ _shifted(mixed, 32)) * 0x735A2D97 & _WORD
    words = [hashed ^ hashed >> 15]
    for _ in range(3):
        words.append(words[-1] * _MULTIPLIER & _WORD)
    return torch.stack([(word >> 9).float() for word in words], 1).flatten()[:count] * 2.0**-23


def _split_mix(seed: Tensor) -> Tensor:
    """SplitMix64's output at position `seed`. Its constants are written as signed numbers."""
    mixed = seed * (0x9E3779B97F4A7C15 - 2**64)
    mixed = (mixed ^ _shifted(mixed, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    mixed = (mixed ^ _shifted(mixed, 27)) * (0x94D049BB133111EB - 2**64)
    return mixed ^ _shifted(mixed, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A right shift that brings in zeros."""
    return x >> bits & (1 << 64 - bits) - 1
