"""Many tensors in one launch: a table on the GPU, built once and again when the tensors change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_uint64, c_void_p, memmove
from importlib import resources
from operator import attrgetter, not_, or_
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from opwatch import _torch
from opwatch.gpu.kernel import Kernel
from opwatch.gpu.structs import cuda_struct
from opwatch.scan.layout import FORMATS

THREADS, CHUNK_BYTES = 256, 1 << 17
_RESTORING_BLOCKS = 128
_SQUARED = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_PLAIN = {Tensor, nn.Parameter}
_FORM = attrgetter("dtype"), Tensor.stride, Tensor.get_device
_BYTES, _IS_NESTED = attrgetter("nbytes"), attrgetter("is_nested")
_NOTHING = torch.empty(0, device="cpu")

_FIELDS = "address", "bytes", "format", "tolerated", "position", "source", "last_chunk"
_ROW = np.dtype([(name, np.uint64) for name in _FIELDS])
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
    #: For each tensor, the plain strided one of this rank's values, which may be empty.
    values: Sequence[Tensor]
    on_gpus: list[DeviceRows]
    #: The positions of the tensors that have values but no row: not dense, say, or not on a GPU.
    others: list[int]


class TensorTable:
    """Holds no tensor. A table for `floats` leaves out tensors that cannot be non-finite.

    Weights and buffers stay where they are, so their rows stay on the GPU. Gradients move at every
    step but keep their form, so only their addresses are written anew.
    """

    def __init__(self, floats: bool = True) -> None:
        self._floats = floats
        self._places: Any = None
        self._forms: Any = None
        self._rows: dict[int, NDArray[Any]] = {}  # by device, on the host
        self._on_gpus: list[DeviceRows] = []
        self._others: list[int] = []

    def plan(
        self, tensors: Sequence[Tensor], tolerated: Sequence[int] = (), sources: Sequence[int] = ()
    ) -> TablePlan:
        """`sources` are the addresses to restore the tensors from."""
        values, addresses = _located(tensors)
        sizes, extras = list(map(_BYTES, values)), (list(tolerated), list(sources))
        if (addresses, sizes, extras) != self._places:
            forms = sizes, extras, [list(map(part, values)) for part in _FORM]
            if forms != self._forms:
                self._build(values, tolerated, sources)
            self._places, self._forms = (addresses, sizes, extras), forms
            every = np.array(addresses, dtype=np.uint64)
            self._on_gpus = [_upload(device, rows, every) for device, rows in self._rows.items()]
        return TablePlan(values, self._on_gpus, self._others)

    def _build(
        self, tensors: Sequence[Tensor], tolerated: Sequence[int], sources: Sequence[int]
    ) -> None:
        positions: dict[int, list[int]] = defaultdict(list)
        self._others = []
        for at, tensor in enumerate(tensors):
            if tensor.numel() and (tensor.dtype in FORMATS or not self._floats):
                fits = tensor.dtype in _SQUARED or not self._floats
                has_row = fits and tensor.is_cuda and _is_dense(tensor) and not tensor.is_neg()
                (positions[tensor.get_device()] if has_row else self._others).append(at)
        self._rows = {}
        for device, own in positions.items():
            rows = self._rows[device] = np.zeros(len(own), _ROW)
            rows["position"] = own
            rows["bytes"] = [tensors[at].nbytes for at in own]
            rows["format"] = [FORMATS.get(tensors[at].dtype, 0) for at in own]
            rows["tolerated"] = [tolerated[at] for at in own] if tolerated else 0
            rows["source"] = [sources[at] for at in own] if sources else 0
            rows["last_chunk"] = np.cumsum((rows["bytes"] + (CHUNK_BYTES - 1)) // CHUNK_BYTES)


def _located(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[int]]:
    """The plain tensors of this rank's values, and their addresses."""
    with suppress(RuntimeError):  # a sparse or a lazy one has no address
        if _PLAIN.issuperset(map(type, tensors)):
            addresses = list(map(Tensor.data_ptr, tensors))
            # A rank's shard of a parameter may be empty, and then has no address either.
            located = all(addresses) or all(map(or_, addresses, map(not_, map(_BYTES, tensors))))
            if located and not any(map(_IS_NESTED, tensors)):
                return tensors, addresses
    stored = map(_torch.stored_values, tensors)
    values = [_NOTHING if each is None or not each.data_ptr() else each for each in stored]
    return values, list(map(Tensor.data_ptr, values))


def _is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _upload(device: int, rows: NDArray[Any], addresses: NDArray[np.uint64]) -> DeviceRows:
    rows["address"] = addresses[rows["position"]]
    with _torch.no_dispatch():
        host = torch.empty(rows.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        memmove(host.data_ptr(), rows.ctypes.data, rows.nbytes)
        memory = host.to(torch.device("cuda", device), non_blocking=True)
    return DeviceRows(device, memory, len(rows), int(rows["last_chunk"][-1]))
