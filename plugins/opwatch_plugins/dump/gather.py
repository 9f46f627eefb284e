"""Copy chosen rows of a tensor to the host, as they are now, without waiting for the GPU."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opwatch import OpwatchError
from opwatch.plugin import Kernel, Readout, ReadoutQueue, cuda_struct, merged_axes, resident_blocks
from opwatch_plugins.dump.sampling import Indices

THREADS, MAX_DIMS = 256, 8
STAGING_BYTES = 256 << 20  # of packed rows on a GPU at a time

Dim = cuda_struct("", size=c_int64, stride=c_int64)
RowLayout = cuda_struct("Layout", row_stride=c_int64, dims=c_int64, dim=Dim * MAX_DIMS)
Gather = cuda_struct(
    "",
    source=c_void_p,
    rows=c_void_p,
    packed=c_void_p,
    units=c_int64,
    unit_bytes=c_int64,
    layout=RowLayout,
)
_KERNEL = Kernel(files(__package__).joinpath("gather.cu").read_text(), "gather_rows", Gather)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Allocate = Callable[[tuple[int, ...], torch.dtype, torch.device, str], torch.Tensor]


def as_numpy(readout: Readout) -> NDArray[Any]:
    """Waits. Floats of under 32 bits come as float32, which holds them exactly."""
    tensor = readout.wait()
    if tensor.is_floating_point() and tensor.itemsize < 4:
        return tensor.float().numpy()
    # A copy lets pinned memory go back to its pool while the values wait for a file.
    return tensor.numpy().copy() if tensor.is_pinned() else tensor.numpy()


def gather_reference(tensor: torch.Tensor, rows: Indices | None) -> torch.Tensor:
    bits = tensor.view(_INTEGERS[tensor.itemsize])  # not every dtype can be indexed
    if rows is None:
        return bits.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
    return bits.index_select(0, torch.from_numpy(rows).to(tensor.device)).view(tensor.dtype)


def layout_of(tensor: torch.Tensor) -> tuple[int, Any] | None:
    """The kernel's unit in bytes and its `RowLayout`, or None if a row has too many axes."""
    item = tensor.itemsize
    # An element's bytes are the innermost axis, so that strides count bytes.
    strides = (*(stride * item for stride in tensor.stride()[1:]), 1)
    dims = [(axis.size, axis.stride) for axis in merged_axes((*tensor.shape[1:], item), strides)]
    if dims[0][1] != 1:
        dims.insert(0, (1, 1))
    if len(dims) > MAX_DIMS:
        return None
    (run, _), *outer = dims
    row_stride = tensor.stride(0) * item
    unit = math.gcd(16, tensor.data_ptr(), run, row_stride, *(stride for _, stride in outer))
    layout = RowLayout(row_stride=row_stride // unit, dims=len(dims))
    layout.dim[0] = Dim(size=run // unit, stride=1)
    for at, (size, stride) in enumerate(outer, 1):
        layout.dim[at] = Dim(size=size, stride=stride // unit)
    return unit, layout


def gather_into(packed: torch.Tensor, tensor: torch.Tensor, rows: Indices | None) -> None:
    """On the current stream of the tensor's GPU."""
    if (found := layout_of(tensor)) is None:
        return gather_into(packed, tensor.contiguous(), rows)
    (unit, layout), device = found, tensor.device
    units = packed.nbytes // unit
    job = Gather(source=tensor.data_ptr(), packed=packed.data_ptr(), units=units)
    job.unit_bytes, job.layout = unit, layout
    if rows is not None:
        chosen = torch.from_numpy(rows).pin_memory().to(device, non_blocking=True)
        job.rows = chosen.data_ptr()
    blocks = min(-(-units // THREADS), resident_blocks(device.index, THREADS))
    return _KERNEL.launch_struct(device.index, blocks, THREADS, job)


class Copier:
    """Packs rows on the training stream, and moves them to pinned memory on a stream of its own."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._in_flight = ReadoutQueue[tuple[Readout, torch.Tensor]]()  # with each one's source
        self._staged = 0
        self._lock = threading.Lock()

    def snapshot(self, tensor: torch.Tensor, rows: Indices | None = None) -> Readout:
        """`tensor[rows]`, or all of it. The tensor is dense, real and has at least one axis."""
        if not tensor.is_cuda:
            return Readout(gather_reference(tensor, rows).cpu())
        shape = (len(tensor) if rows is None else len(rows), *tensor.shape[1:])
        host = torch.empty(shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        if not host.numel():
            return Readout(host)
        current = torch.cuda.current_stream(tensor.device)
        filled = torch.cuda.Event(blocking=True)  # so that the writer sleeps rather than spins
        with self._lock:
            packed = self._stage(host, tensor.device, optional=rows is None)
            if packed is None:  # no room for a second copy, so the GPU waits for this one
                host.copy_(tensor, non_blocking=True)
                filled.record(current)
                return Readout(host, filled)
            gather_into(packed, tensor, rows)
            if (side := self._streams.get(tensor.device)) is None:
                side = self._streams[tensor.device] = torch.cuda.Stream(tensor.device)
            side.wait_stream(current)
            with torch.cuda.stream(side):
                host.copy_(packed, non_blocking=True)
            filled.record(side)
            readout = Readout(host, filled)
            self._in_flight.put((readout, packed), readout)
            self._staged += packed.nbytes
        return readout

    def warm_up(self, device: torch.device) -> None:
        """Compile now, or find that CuPy is missing: the first chosen sample may be hours away."""
        if device.type == "cuda" and device not in self._streams:
            self.snapshot(torch.zeros(1, device=device), np.zeros(1, np.int64))

    def release(self, wait: bool = False) -> None:
        """Free the device memory of the copies that are done, or wait for them all."""
        with self._lock:
            self._release(wait)

    def _release(self, wait: bool) -> None:
        for readout, packed in self._in_flight.take(wait):
            readout.wait()
            self._staged -= packed.nbytes

    def _stage(
        self, like: torch.Tensor, device: torch.device, optional: bool
    ) -> torch.Tensor | None:
        self._release(wait=False)
        if optional and self._staged + like.nbytes > STAGING_BYTES:
            return None
        try:
            return self._allocate(like.shape, like.dtype, device, "dump's copy of chosen rows")
        except (OpwatchError, torch.OutOfMemoryError):
            if optional:
                return None
            if not self._in_flight:
                raise
        self._release(wait=True)
        return self._stage(like, device, optional)
