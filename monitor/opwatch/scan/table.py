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

THREADS, CHUNK_BYTES, MAX_ROWS = 256, 1 << 17, 480
_RESTORING_BLOCKS = 128
_SQUARED = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_PLAIN = {Tensor, nn.Parameter}
_FORM = attrgetter("dtype"), Tensor.stride, Tensor.get_device
_BYTES, _IS_NESTED = attrgetter("nbytes"), attrgetter("is_nested")
_NOTHING = torch.empty(0, device="cpu")

_FIELDS = "bytes", "format", "tolerated", "position", "spare", "last_chunk"
_ROW = np.dtype([(name, np.uint64) for name in _FIELDS])
_Job = cuda_struct(
    "Job",
    rows=c_void_p,
    count=c_uint64,
    chunks=c_uint64,
    sums=c_void_p,
    flag=c_void_p,
    addresses=c_uint64 * MAX_ROWS,
)
_SOURCE = resources.files(__package__).joinpath("table.cu").read_text(encoding="utf-8")
_SQUARES, _SAVE, _RESTORE = (Kernel(_SOURCE, name, _Job) for name in ("squares", "save", "restore"))


def is_compiled(device: torch.device) -> bool:
    """Whether the kernels are ready for it. A run that needs no scan needs no CuPy either."""
    return device.type == "cuda" and _SQUARES.is_loaded(device.index)


class DeviceRows:
    """As many of the table's rows on one GPU as a launch takes."""

    def __init__(self, device: int, rows: NDArray[Any]) -> None:
        self.device, self._positions = device, rows["position"].tolist()
        with _torch.no_dispatch():
            host = torch.empty(rows.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            memmove(host.data_ptr(), rows.ctypes.data, rows.nbytes)
            self._memory = host.to(torch.device("cuda", device), non_blocking=True)
        self._chunks = int(rows["last_chunk"][-1])
        self._job = _Job(rows=self._memory.data_ptr(), count=len(rows), chunks=self._chunks)

    def place(self, addresses: list[int]) -> None:
        """`addresses` has one for each position."""
        self._job.addresses[: len(self._positions)] = [addresses[at] for at in self._positions]

    def add_squares(self, sums: int | None, alarm: int) -> None:
        """`sums` is the address of a float64 for each position, and `alarm` that of a float32."""
        self._job.sums, self._job.flag = sums, alarm
        _SQUARES.launch_struct(self.device, self._chunks, THREADS, self._job)

    def save(self) -> None:
        _SAVE.launch_struct(self.device, self._chunks, THREADS, self._job)

    def restore_if(self, flag: Tensor) -> None:
        self._job.flag, blocks = flag.data_ptr(), min(self._chunks, _RESTORING_BLOCKS)
        _RESTORE.launch_struct(self.device, blocks, THREADS, self._job)


class TablePlan(NamedTuple):
    #: For each tensor, the plain strided one of this rank's values, which may be empty.
    values: Sequence[Tensor]
    on_gpus: list[DeviceRows]
    #: The positions of the tensors that have values but no row: not dense, say, or not on a GPU.
    others: list[int]


class TensorTable:
    """Holds no tensor. A table for `floats` leaves out tensors that cannot be non-finite.

    Its rows stay on the GPU while the tensors keep their form. A plan holds until the next.
    """

    def __init__(self, floats: bool = True) -> None:
        self._floats = floats
        self._places: Any = None
        self._forms: Any = None
        self._on_gpus: list[DeviceRows] = []
        self._others: list[int] = []

    def plan(
        self, tensors: Sequence[Tensor], tolerated: Sequence[int] = (), spares: Sequence[int] = ()
    ) -> TablePlan:
        """`spares` are the addresses of copies, to save the tensors to and restore them from."""
        values, addresses = _located(tensors)
        sizes, extras = list(map(_BYTES, values)), (list(tolerated), list(spares))
        if (addresses, sizes, extras) != self._places:
            forms = sizes, extras, [list(map(part, values)) for part in _FORM]
            if forms != self._forms:
                self._build(values, tolerated, spares)
            self._places, self._forms = (addresses, sizes, extras), forms
            for rows in self._on_gpus:
                rows.place(addresses)
        return TablePlan(values, self._on_gpus, self._others)

    def _build(
        self, tensors: Sequence[Tensor], tolerated: Sequence[int], spares: Sequence[int]
    ) -> None:
        positions: dict[int, list[int]] = defaultdict(list)
        self._places, self._forms, self._on_gpus, self._others = None, None, [], []
        for at, tensor in enumerate(tensors):
            if tensor.numel() and (tensor.dtype in FORMATS or not self._floats):
                fits = tensor.dtype in _SQUARED or not self._floats
                is_stored = not (tensor.is_neg() or tensor.is_conj())
                has_row = fits and tensor.is_cuda and is_stored and _is_dense(tensor)
                (positions[tensor.get_device()] if has_row else self._others).append(at)
        for device, every in positions.items():
            for own in (every[at : at + MAX_ROWS] for at in range(0, len(every), MAX_ROWS)):
                rows = np.zeros(len(own), _ROW)
                rows["position"] = own
                rows["bytes"] = [tensors[at].nbytes for at in own]
                rows["format"] = [FORMATS.get(tensors[at].dtype, 0) for at in own]
                rows["tolerated"] = [tolerated[at] for at in own] if tolerated else 0
                rows["spare"] = [spares[at] for at in own] if spares else 0
                rows["last_chunk"] = np.cumsum((rows["bytes"] + (CHUNK_BYTES - 1)) // CHUNK_BYTES)
                self._on_gpus.append(DeviceRows(device, rows))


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
