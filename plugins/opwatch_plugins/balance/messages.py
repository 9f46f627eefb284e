"""Lay pieces of batches out in a host buffer and a GPU buffer, and read them back.

A piece's host part is the length of its JSON header, the header, and its CPU tensors. Its GPU
part is its CUDA tensors. The header is on the host, so the receiver never waits for its GPU.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
import torch

from opwatch.plugin import Batch, Layout
from opwatch_plugins.balance import codec
from opwatch_plugins.balance.packing import aligned, pack, place, unpack
from opwatch_plugins.balance.planners import Ints

_PREFIX = 8
Buffers = tuple[torch.Tensor, torch.Tensor | None]


def write_pieces(pieces: Sequence[Batch], spaces: Ints, buffers: Buffers) -> None:
    """`spaces` (pieces x 2) are the aligned sizes that sender and receiver have agreed on."""
    host, layout = buffers[0].numpy(), _Placement()
    for piece, start, end in zip(pieces, spaces.cumsum(0) - spaces, spaces.cumsum(0), strict=True):
        tensors: list[torch.Tensor] = []
        tree = codec.encode_batch(piece, tensors)
        header = codec.dumps([[codec.spec(tensor) for tensor in tensors], tree])
        framed = len(header).to_bytes(_PREFIX, "little") + header
        if (layout.add(tensors, start, len(framed)) > end).any():
            raise AssertionError("a piece of a batch is larger than was announced")
        host[start[0] : start[0] + len(framed)] = np.frombuffer(framed, np.uint8)
    for buffer, tensors, offsets in zip(buffers, layout.tensors, layout.offsets, strict=True):
        if buffer is not None:
            pack(tensors, offsets, buffer)


def read_pieces(
    spaces: Ints, buffers: Buffers, layout: Layout, device: torch.device | None
) -> list[Batch]:
    host, placement, parsed = buffers[0].numpy(), _Placement(), []
    for start in spaces.cumsum(0) - spaces:
        first = start[0] + _PREFIX
        length = int.from_bytes(host[start[0] : first].tobytes(), "little")
        specs, tree = json.loads(host[first : first + length].tobytes())
        tensors = [
            torch.empty(shape, dtype=getattr(torch, dtype), device=device if on_gpu else "cpu")
            for dtype, shape, on_gpu in specs
        ]
        placement.add(tensors, start, _PREFIX + length)
        parsed.append((tree, tensors))
    for buffer, tensors, offsets in zip(buffers, placement.tensors, placement.offsets, strict=True):
        if buffer is not None:
            unpack(buffer, offsets, tensors)
    return [codec.decode_batch(tree, iter(tensors), layout) for tree, tensors in parsed]


class _Placement:
    """The tensors of the host buffer and of the GPU buffer, and their offsets."""

    def __init__(self) -> None:
        self.tensors: tuple[list[torch.Tensor], ...] = ([], [])
        self.offsets: tuple[list[int], ...] = ([], [])

    def add(self, tensors: list[torch.Tensor], start: Ints, header: int) -> Ints:
        """Place one piece's tensors, and return where it ends in each buffer."""
        ends = []
        for side, first in enumerate((int(start[0]) + aligned(header), int(start[1]))):
            chosen = [tensor for tensor in tensors if tensor.is_cuda == side]
            *offsets, end = place(chosen, first)
            self.tensors[side].extend(chosen)
            self.offsets[side].extend(offsets)
            ends.append(end)
        return np.array(ends)
