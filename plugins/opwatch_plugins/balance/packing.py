"""Copy tensors into one byte buffer and out of it: one kernel on a GPU, PyTorch elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from functools import cache
from importlib.resources import files
from itertools import accumulate
from operator import attrgetter
from struct import Struct

from torch import Tensor

from opwatch.plugin import Kernel, cuda_struct

ALIGNMENT = 16
_FEW, _MANY, _THREADS, _TILE_BYTES = 4, 120, 256, 16384  # as in pack.cu
_SOURCE = files(__package__).joinpath("pack.cu").read_text("utf-8")
_TABLES = {
    runs: cuda_struct(
        f"Table<{runs}>",
        count=c_int64,
        buffer=c_void_p,
        into_buffer=c_int64,
        tensor=c_int64 * runs,
        offset=c_int64 * runs,
        bytes=c_int64 * runs,
        end_block=c_int64 * runs,
    )
    for runs in (_FEW, _MANY)
}
_COLUMNS_AT = _TABLES[_FEW].tensor.offset
_KERNELS = {runs: Kernel(_SOURCE, f"copy_{runs}", table) for runs, table in _TABLES.items()}
_nbytes = attrgetter("nbytes")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(tensors: Sequence[Tensor], start: int) -> list[int]:
    """Where each tensor goes if they follow each other from `start`, and where the last ends."""
    offsets = [start]
    for tensor in tensors:
        offsets.append(offsets[-1] + aligned(tensor.nbytes))
    return offsets


def pack(tensors: Sequence[Tensor], offsets: Sequence[int], buffer: Tensor) -> None:
    """Write the tensors' elements, row by row, at aligned `offsets` of a uint8 buffer."""
    if not buffer.is_cuda:
        return pack_reference(tensors, offsets, buffer)
    if not _are_dense(tensors, buffer):
        tensors = [t if _are_dense([t], buffer) else _made_dense(t, buffer) for t in tensors]
    _launch(buffer, offsets, tensors, into_buffer=True)


def unpack(buffer: Tensor, offsets: Sequence[int], tensors: Sequence[Tensor]) -> None:
    """Fill newly allocated tensors from `offsets` of the buffer."""
    if not buffer.is_cuda:
        return unpack_reference(buffer, offsets, tensors)
    _launch(buffer, offsets, tensors, into_buffer=False)


def pack_reference(tensors: Sequence[Tensor], offsets: Sequence[int], buffer: Tensor) -> None:
    for tensor, offset in zip(tensors, offsets, strict=True):
        buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(
            tensor.detach()
        )


def unpack_reference(buffer: Tensor, offsets: Sequence[int], tensors: Sequence[Tensor]) -> None:
    for tensor, offset in zip(tensors, offsets, strict=True):
        tensor.view(-1).copy_(buffer[offset : offset + tensor.nbytes].view(tensor.dtype))


def _are_dense(tensors: Sequence[Tensor], buffer: Tensor) -> bool:
    """Whether their values are, in order, the bytes at their addresses on the buffer's GPU."""
    return (
        all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_conj, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and {*map(Tensor.get_device, tensors)} <= {buffer.get_device()}
    )


def _made_dense(tensor: Tensor, buffer: Tensor) -> Tensor:
    return buffer.new_empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


@cache
def _column_writer(runs: int, count: int) -> Callable[..., None]:
    """Writes `count` values to each of `tensor`, `offset`, `bytes` and `end_block`, in one call."""
    column = f"{count}q{8 * (runs - count)}x"
    return Struct(4 * column).pack_into


def _launch(
    buffer: Tensor, offsets: Sequence[int], tensors: Sequence[Tensor], into_buffer: bool
) -> None:
    """The table travels as the kernel's parameters, so nothing is uploaded first.

    For small tensors the host is the limit, so Python handles whole columns and not each run.
    """
    device, base = buffer.get_device(), buffer.data_ptr()
    for start in range(0, len(tensors), _MANY):
        group = tensors[start : start + _MANY]
        count, sizes = len(group), list(map(_nbytes, group))
        runs = _FEW if count <= _FEW else _MANY
        ends = list(accumulate([-(-size // _TILE_BYTES) for size in sizes]))
        table = _TABLES[runs]()
        table.count, table.buffer, table.into_buffer = count, base, into_buffer
        addresses, places = map(Tensor.data_ptr, group), offsets[start : start + count]
        _column_writer(runs, count)(table, _COLUMNS_AT, *addresses, *places, *sizes, *ends)
        if ends[-1]:
            _KERNELS[runs].launch_struct(device, ends[-1], _THREADS, table)
