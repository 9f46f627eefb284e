"""Copy tensors into one byte buffer and out of it: one kernel on a GPU, PyTorch elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files

import torch

from opwatch.plugin import Kernel

ALIGNMENT = 16
_RUNS, _THREADS, _TILE_BYTES = 48, 256, 16384  # as in pack.cu
_copy_runs = Kernel(files(__package__).joinpath("pack.cu").read_text("utf-8"), "copy_runs")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(tensors: Sequence[torch.Tensor], start: int) -> list[int]:
    """Where each tensor goes if they follow each other from `start`, and where the last ends."""
    offsets = [start]
    for tensor in tensors:
        offsets.append(offsets[-1] + aligned(tensor.nbytes))
    return offsets


def pack(tensors: Sequence[torch.Tensor], offsets: Sequence[int], buffer: torch.Tensor) -> None:
    """Write the tensors' elements, row by row, at aligned `offsets` of a uint8 buffer."""
    if not buffer.is_cuda:
        return pack_reference(tensors, offsets, buffer)
    device, base = buffer.device, buffer.data_ptr()
    dense = [_dense(tensor, device) for tensor in tensors]
    runs = zip(dense, offsets, strict=True)
    _launch(device.index, [(t.data_ptr(), base + at, t.nbytes) for t, at in runs])


def unpack(buffer: torch.Tensor, offsets: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
    """Fill newly allocated tensors from `offsets` of the buffer."""
    if not buffer.is_cuda:
        return unpack_reference(buffer, offsets, tensors)
    base, runs = buffer.data_ptr(), zip(tensors, offsets, strict=True)
    _launch(buffer.device.index, [(base + at, t.data_ptr(), t.nbytes) for t, at in runs])


def pack_reference(
    tensors: Sequence[torch.Tensor], offsets: Sequence[int], buffer: torch.Tensor
) -> None:
    for tensor, offset in zip(tensors, offsets, strict=True):
        buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(
            tensor.detach()
        )


def unpack_reference(
    buffer: torch.Tensor, offsets: Sequence[int], tensors: Sequence[torch.Tensor]
) -> None:
    for tensor, offset in zip(tensors, offsets, strict=True):
        tensor.view(-1).copy_(buffer[offset : offset + tensor.nbytes].view(tensor.dtype))


def _dense(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor with its values, in order, as the bytes at its address."""
    lazy = tensor.is_conj() or tensor.is_neg()
    if tensor.is_contiguous() and not lazy and tensor.device == device:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())


def _launch(device: int, runs: list[tuple[int, int, int]]) -> None:
    """The table travels as the kernel's parameters, so nothing is uploaded first."""
    runs = [run for run in runs if run[2]]
    for start in range(0, len(runs), _RUNS):
        group, blocks = runs[start : start + _RUNS], 0
        words = [len(group)]
        for source, target, size in group:
            words += (source, target, size, blocks)
            blocks += -(-size // _TILE_BYTES)
        _copy_runs.launch(device, blocks, _THREADS, words + [0] * (4 * (_RUNS - len(group))))
