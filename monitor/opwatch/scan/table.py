"""Many tensors in one launch: a table on the GPU, built once and again when the tensors change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_uint64, c_void_p, sizeof
from importlib import resources
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.gpu.kernel import Kernel
from opwatch.gpu.structs import cuda_struct
from opwatch.scan.layout import FORMATS

THREADS, CHUNK_BYTES = 256, 1 << 17
_RESTORING_BLOCKS = 128
_KEPT_PLANS = 4  # an allocator may take turns between a few sets of addresses
_SQUARED = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_PLAIN = {Tensor, nn.Parameter}
_FORM = Tensor.data_ptr, attrgetter("dtype"), Tensor.numel, Tensor.stride

_FIELDS = "address", "bytes", "format", "tolerated", "position", "source", "last_chunk"
_Row = cuda_struct("Row", **dict.fromkeys(_FIELDS, c_uint64))
_Squares = cuda_struct("", rows=c_void_p, count=c_uint64, sums=c_void_p, alarm=c_void_p)
_Restore = cuda_struct("", rows=c_void_p, count=c_uint64, chunks=c_uint64, flag=c_void_p)
_SOURCE = resources.files(__package__).joinpath("table.cu").read_text(encoding="utf-8")
_SQUARES, _RESTORE = Kernel(_SOURCE, "squares", _Squares), Kernel(_SOURCE, "restore", _Restore)


class DeviceRows(NamedTuple):
    """The table's rows on one GPU."""

    device: int
    memory: Tensor
    rows: int
    chunks: int

    def add_squares(self, sums: int | None, alarm: int) -> None:
        """`sums` is the address of a float64 for each position, and `alarm` that of a float32."""
        job = _Squares(rows=self.memory.data_ptr(), count=self.rows, sums=sums, alarm=alarm)
        _SQUARES.launch_struct(self.device, self.chunks, THREADS, job)

    def restore_if(self, flag: Tensor) -> None:
        rows, chunks = self.memory.data_ptr(), self.chunks
        job = _Restore(rows=rows, count=self.rows, chunks=chunks, flag=flag.data_ptr())
        _RESTORE.launch_struct(self.device, min(chunks, _RESTORING_BLOCKS), THREADS, job)


class TablePlan(NamedTuple):
    on_gpus: list[DeviceRows]
    #: The positions of the tensors that have values but no row: not dense, say, or not on a GPU.
    others: list[int]


class TensorTable:
    """Holds no tensor. A table for `floats` leaves out tensors that cannot be non-finite."""

    def __init__(self, floats: bool = True) -> None:
        self._floats = floats
        self._plans: list[tuple[Any, TablePlan]] = []

    def plan(
        self, tensors: Sequence[Tensor], tolerated: Sequence[int] = (), sources: Sequence[int] = ()
    ) -> TablePlan:
        """`tensors` come from `local_values`. `sources` are addresses to restore them from."""
        key = [list(map(part, tensors)) for part in _FORM], list(tolerated), list(sources)
        for known, plan in self._plans:
            if known == key:
                return plan
        plan = self._build(tensors, tolerated, sources)
        self._plans = [(key, plan), *self._plans[: _KEPT_PLANS - 1]]
        return plan

    def _build(
        self, tensors: Sequence[Tensor], tolerated: Sequence[int], sources: Sequence[int]
    ) -> TablePlan:
        rows, others = defaultdict(list), []
        for at, tensor in enumerate(tensors):
            if not tensor.numel() or (self._floats and tensor.dtype not in FORMATS):
                continue
            fits = tensor.dtype in _SQUARED or not self._floats
            if not (fits and tensor.is_cuda and _is_dense(tensor)) or tensor.is_neg():
                others.append(at)
                continue
            own = rows[tensor.get_device()]
            chunks = (own[-1].last_chunk if own else 0) - (-tensor.nbytes // CHUNK_BYTES)
            row = _Row(
                address=tensor.data_ptr(), bytes=tensor.nbytes, position=at, last_chunk=chunks
            )
            row.format = FORMATS.get(tensor.dtype, 0)
            row.tolerated, row.source = (
                tolerated[at] if tolerated else 0,
                sources[at] if sources else 0,
            )
            own.append(row)
        return TablePlan([_upload(device, own) for device, own in rows.items()], others)


_NOTHING = torch.empty(0, device="cpu")


def local_values(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """For each, the plain strided tensor of this rank's values, which may be empty."""
    try:
        plain = _PLAIN.issuperset(map(type, tensors)) and all(map(Tensor.data_ptr, tensors))
        if plain and not any(map(attrgetter("is_nested"), tensors)):
            return tensors
    except RuntimeError:  # some are sparse
        pass
    stored = map(_torch.stored_values, tensors)
    return [_NOTHING if each is None or not each.data_ptr() else each for each in stored]


def _is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _upload(device: int, rows: list[Any]) -> DeviceRows:
    with _torch.no_dispatch(), _torch.outside_inference():
        host = torch.empty(
            len(rows) * sizeof(_Row), dtype=torch.uint8, device="cpu", pin_memory=True
        )
        (_Row * len(rows)).from_address(host.data_ptr())[:] = rows
        memory = host.to(torch.device("cuda", device), non_blocking=True)
    return DeviceRows(device, memory, len(rows), rows[-1].last_chunk)
