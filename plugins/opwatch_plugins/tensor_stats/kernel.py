"""Launch `stats.cu` on a CUDA tensor of any dtype, strides and alignment."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib.resources import files
from typing import Any

import torch

from opwatch.plugin import Kernel, Slots, cuda_struct, merged_axes, raw_stream

THREADS, RESIDENT, MAX_DIMS, MAX_JOBS = 512, 2, 8, 32
MAX_HELD_BYTES = 32 << 20  # of tensors that wait for a launch, since they may be copies
_WAVES = 4  # of resident blocks, after which tensors wait no longer
_SUMMARY_WORDS = 6
_ELEMENTS = {
    torch.float32: "Float32",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.float64: "Float64",
    torch.int16: "Integer<unsigned short, short>",
    torch.int32: "Integer<unsigned, int>",
    torch.int64: "Integer<u64, i64>",
    torch.uint16: "Integer<unsigned short, unsigned short>",
    torch.uint32: "Integer<unsigned, unsigned>",
    torch.uint64: "Integer<u64, u64>",
}

Allocate = Callable[[tuple[int, ...], torch.dtype, torch.device, str], torch.Tensor]

Dim = cuda_struct("", size=c_int64, stride=c_int64, step=c_int64)
_LAYOUTS = {
    False: cuda_struct("Layout", dims=c_int64),
    True: cuda_struct("Layout", dims=c_int64, dim=Dim * MAX_DIMS),
}
#: The kernel's parameters, by whether it is the strided variant.
_PARAMETERS = {
    strided: cuda_struct(
        "",
        data=c_void_p,
        size=c_int64,
        head=c_int64,
        rounds=c_int64,
        table=c_void_p,
        row=c_void_p,
        finished=c_void_p,
        summaries=c_void_p,
        layout=layout,
    )
    for strided, layout in _LAYOUTS.items()
}
_Job = cuda_struct(
    "Job",
    data=c_void_p,
    size=c_int64,
    head=c_int64,
    rounds=c_int64,
    row=c_void_p,
    last_block=c_int64,
)
_Jobs = cuda_struct(
    "Jobs", table=c_void_p, finished=c_void_p, summaries=c_void_p, job=_Job * MAX_JOBS
)


@dataclass(frozen=True, slots=True)
class Plan:
    kernel: Kernel
    blocks: int
    parameters: Any  # Each launch sets its own addresses in it.
    strided: bool


def source(
    dtype: torch.dtype, strided: bool, histogram: bool, fingerprint: bool, jobs: int = 0
) -> str:
    settings = {
        "ELEMENT": _ELEMENTS.get(dtype, "Byte"),
        "STRIDED": int(strided),
        "JOBS": jobs,
        "HISTOGRAM": int(histogram),
        "FINGERPRINT": int(fingerprint),
        "THREADS": THREADS,
        "LOADS": _loads(dtype, histogram or fingerprint),
        "RESIDENT": RESIDENT,
    }
    defines = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    return defines + files(__package__).joinpath("stats.cu").read_text()


def _loads(dtype: torch.dtype, extras: bool) -> int:
    """As many as the registers hold."""
    return min(dtype.itemsize, 4) if extras or dtype.itemsize == 1 else 4


@cache
def _kernel(dtype: torch.dtype, strided: bool, histogram: bool, fingerprint: bool) -> Kernel:
    return Kernel(
        source(dtype, strided, histogram, fingerprint), "tensor_stats", _PARAMETERS[strided]
    )


@cache
def _kernel_for_jobs(dtype: torch.dtype, histogram: bool, fingerprint: bool) -> Kernel:
    return Kernel(source(dtype, False, histogram, fingerprint, MAX_JOBS), "tensor_stats", _Jobs)


def plan(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    misalignment: int,
    most_blocks: int,
    histogram: bool,
    fingerprint: bool,
) -> Plan | None:
    """None if the tensor has more axes that cannot be merged than the kernel takes."""
    dims = merged_axes(shape, strides, memory_order=True, positions=fingerprint)
    if len(dims) > MAX_DIMS:
        return None
    size, width = torch.Size(shape).numel(), 16 // dtype.itemsize
    inner, inner_stride, _ = dims[0]
    strided = len(dims) > 1 or inner_stride != 1
    parameters = _PARAMETERS[strided](size=size)
    parameters.layout.dims = len(dims)
    if strided:
        aligned = all(n % width == 0 for n in (inner, *(stride for _, stride, _ in dims[1:])))
        tiled, head = inner_stride == 1 and aligned and not misalignment, 0
        parameters.layout.dim[: len(dims)] = [Dim(*axis) for axis in dims]
    else:
        tiled, head = True, min(-misalignment % 16 // dtype.itemsize, size)
    per_round = THREADS * width * _loads(dtype, histogram or fingerprint)
    fits_float32 = dtype.itemsize == 1 or (dtype.is_floating_point and dtype.itemsize <= 4)
    rounds = (size - head) // per_round if tiled and fits_float32 else 0
    wanted = max(rounds, -(-(size - rounds * per_round) // (4 * THREADS)), 1)
    kernel = _kernel(dtype, strided, histogram, fingerprint)
    parameters.head, parameters.rounds = head, rounds
    return Plan(kernel, min(wanted, most_blocks), parameters, strided)


class Launcher:
    """Scans the tensors of one GPU, on the current stream. One thread may use it at a time."""

    def __init__(
        self, device: torch.device, histogram: bool, fingerprint: bool, allocate: Allocate
    ) -> None:
        self._device, self._allocate, self._extras = device, allocate, (histogram, fingerprint)
        self._blocks = RESIDENT * torch.cuda.get_device_properties(device).multi_processor_count
        planner = partial(
            plan, most_blocks=self._blocks, histogram=histogram, fingerprint=fingerprint
        )
        self._plan = lru_cache(maxsize=4096)(planner)
        #: Also counts those of launches that failed.
        self.rows_taken = 0
        self._workspaces: dict[int, torch.Tensor] = {}  # by stream, since streams may overlap
        self._tables: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        # The tensors that wait for a launch, by dtype, each with its plan and its row.
        self._held: dict[torch.dtype, list[tuple[torch.Tensor, Plan, int]]] = {}
        self._held_bytes = self._held_blocks = 0
        self._launched: set[torch.dtype] = set()  # Until then, a failure must show in `scan`.
        self._jobs = _Jobs()
        self._each_job = list(self._jobs.job)  # Each access would make a new view.

    def scan(self, tensor: torch.Tensor, slots: Slots, may_wait: bool = False) -> None:
        """Fill the next row of `slots`. With `may_wait`, `tensor` stays as it is until `flush`."""
        address, dtype, index = tensor.data_ptr(), tensor.dtype, self._device.index
        how = self._plan(dtype, tensor.shape, tensor.stride(), address % 16)
        if how is None:
            return self.scan(tensor.contiguous(), slots)
        row = slots.take()
        self.rows_taken += 1
        if may_wait and not how.strided:
            (held := self._held.setdefault(dtype, [])).append((tensor, how, row))
            self._held_bytes += tensor.nbytes
            self._held_blocks += how.blocks
            is_large = (
                self._held_bytes > MAX_HELD_BYTES or self._held_blocks > _WAVES * self._blocks
            )
            if is_large or len(held) == MAX_JOBS or dtype not in self._launched:
                self.flush()
            return None
        parameters = how.parameters
        parameters.data, parameters.row = address, row
        self._lend_memory(parameters, dtype)
        return how.kernel.launch_struct(index, how.blocks, THREADS, parameters)

    def flush(self) -> None:
        """Scan the tensors that have waited. One launch for many spares the GPU their latency."""
        by_dtype, self._held = self._held, {}
        self._held_bytes = self._held_blocks = 0
        for dtype, held in by_dtype.items():
            blocks = 0
            for (tensor, how, row), job in zip(held, self._each_job, strict=False):
                given, blocks = how.parameters, blocks + how.blocks
                job.size, job.head, job.rounds = given.size, given.head, given.rounds
                job.data, job.row, job.last_block = tensor.data_ptr(), row, blocks
            self._lend_memory(self._jobs, dtype)
            kernel = _kernel_for_jobs(dtype, *self._extras)
            kernel.launch_struct(self._device.index, blocks, THREADS, self._jobs)
            self._launched.add(dtype)

    def _lend_memory(self, parameters: Any, dtype: torch.dtype) -> None:
        stream = raw_stream(self._device.index)
        if (workspace := self._workspaces.get(stream)) is None:
            shape = (MAX_JOBS + _SUMMARY_WORDS * (_WAVES + 1) * self._blocks,)
            workspace = self._allocate(shape, torch.int64, self._device, "tensor_stats").zero_()
            self._workspaces[stream] = workspace
        parameters.finished = start = workspace.data_ptr()
        parameters.summaries = start + 8 * MAX_JOBS
        if dtype.itemsize == 1:
            parameters.table = self._table(stream, dtype)

    def _table(self, stream: int, dtype: torch.dtype) -> int:
        """The address of the float32 value of each bit pattern of a one-byte dtype."""
        if (stream, dtype) not in self._tables:
            every = torch.arange(256, dtype=torch.uint8, device=self._device)
            self._tables[stream, dtype] = every.view(dtype).float()
        return self._tables[stream, dtype].data_ptr()
