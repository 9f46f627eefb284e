"""Launches the CUDA kernels. The public functions do what their namesakes in `reference` do."""

from __future__ import annotations

import math
from ctypes import c_double, c_float, c_int64, c_uint64, c_void_p
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch.plugin import Kernel, cuda_struct, raw_stream
from opwatch_plugins.fake_quant.scheme import Scheme, Tiling

THREADS = 256
TILE = 4 * THREADS  # packs that a block takes at a time
REDUCING_BLOCKS = 8192  # each block of a reduction ends in atomics, so there are few
COLUMN_BLOCKS = 16384
STACK_ROWS = 16  # of four elements each: as much as fits a thread's registers

Divisor = cuda_struct("Divisor", value=c_uint64, inverse=c_uint64)
Job = cuda_struct(
    "Job",
    x=c_void_p,
    out=c_void_p,
    unclipped=c_void_p,
    scales=c_void_p,
    peaks=c_void_p,
    state=c_void_p,
    tally=c_void_p,
    seed=c_void_p,
    start=c_int64,
    side=c_int64,
    lowest=c_float,
    highest=c_float,
    inverse_highest=c_float,
    lowest_ratio=c_float,
    observer=c_int64,
    rate=c_double,
    packs=c_int64,
    run=Divisor,
    count=Divisor,
    width=c_int64,
    rows=c_int64,
    chunk=c_int64,
    chunks=c_int64,
)
Observe = cuda_struct(
    "", peaks=c_void_p, state=c_void_p, count=c_int64, observer=c_int64, rate=c_double
)
ObserveRange = cuda_struct("", peaks=c_void_p, state=c_void_p, count=c_int64, window=c_int64)

_QUANTIZE = files(__package__).joinpath("quantize.cu").read_text(encoding="utf-8")
_WINDOW = files(__package__).joinpath("window.cu").read_text(encoding="utf-8")
_observe = Kernel(_QUANTIZE, "observe", Observe)
_observe_range = Kernel(_WINDOW, "observe_range", ObserveRange)
_OBSERVERS = {"abs_max": 0, "moving_average_abs_max": 1, "ema_abs_max": 2}
_DTYPES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}


class _Variant(NamedTuple):
    """The names that `quantize.cu` wants defined."""

    dtype: str
    pack: int
    layout: str
    sides: int = 1
    format: str = "INT"
    half_away: int = 0
    stochastic: int = 0
    own_scales: int = 0
    output: str = "NOTHING"
    mask: int = 0
    tally: int = 0

    def source(self) -> str:
        names = (f"#define {name.upper()} {value}\n" for name, value in self._asdict().items())
        return "".join(names) + _QUANTIZE


class _Walk(NamedTuple):
    """How one launch goes through a tensor."""

    start: int  # the first element
    pack: int
    layout: str
    blocks: int
    job: Any  # It is cached, so a launch sets its addresses in a copy.


def measure(x: Tensor, tiling: Tiling, sides: int) -> Tensor:
    peaks = x.new_zeros(tiling.scales * sides, dtype=torch.int32)
    address, size = x.data_ptr(), x.element_size()
    for kernel, walk in _measuring(tiling, address % 16 == 0, x.dtype, sides):
        job = Job.from_buffer_copy(walk.job)
        job.x, job.peaks = address + walk.start * size, peaks.data_ptr()
        kernel.launch_struct(x.get_device(), walk.blocks, THREADS, job)
    return peaks


def observe(peaks: Tensor, state: Tensor | None, scheme: Scheme) -> Tensor:
    count, device = peaks.numel(), peaks.get_device()
    if state is not None and scheme.observer == "range_abs_max":
        kernel, blocks, job = _observe_range, _ceil(count * 32, THREADS), ObserveRange()
        job.window = scheme.window
    else:
        kernel, blocks, job = _observe, _ceil(count, THREADS), Observe()
        # range_abs_max comes here only without a state, and then every observer is abs_max.
        job.observer, job.rate = _OBSERVERS.get(scheme.observer, 0), scheme.rate
    job.peaks, job.count = peaks.data_ptr(), count
    if state is not None:
        job.state = state.data_ptr()
    kernel.launch_struct(device, blocks, THREADS, job)
    return peaks.view(torch.float32)


def measure_and_observe(x: Tensor, tiling: Tiling, state: Tensor | None, scheme: Scheme) -> Tensor:
    """One launch in place of three for a single scale, where the host's time counts most."""
    address, device = x.data_ptr(), x.get_device()
    launches = _measuring(tiling, address % 16 == 0, x.dtype, scheme.sides)
    kernel, walk = launches[0]
    single = len(launches) == 1 and walk.layout == "TENSOR" and scheme.observer in _OBSERVERS
    # A CUDA graph may be replayed on any stream, so it cannot borrow one's words.
    if not (single and scheme.symmetric) or torch.cuda.is_current_stream_capturing():
        return observe(measure(x, tiling, scheme.sides), state, scheme)
    scale = x.new_empty(1, dtype=torch.float32)
    job = Job.from_buffer_copy(walk.job)
    job.x, job.scales = address, scale.data_ptr()
    job.peaks = _zeroed_words(device, raw_stream(device)).data_ptr()
    job.observer, job.rate = _OBSERVERS[scheme.observer], scheme.rate
    if state is not None:
        job.state = state.data_ptr()
    kernel.launch_struct(device, walk.blocks, THREADS, job)
    return scale


def quantize(
    x: Tensor,
    tiling: Tiling,
    scheme: Scheme,
    scales: Tensor | None,
    *,
    out: Tensor | None,
    state: Tensor | None = None,
    unclipped: Tensor | None = None,
    tally: Tensor | None = None,
    seed: Tensor | None = None,
) -> None:
    address, size = x.data_ptr(), x.element_size()
    aligned, own = address % 16 == 0, scales is None or scheme.blocked
    if own and not _fits_one_pass(tiling, _widest_pack(aligned, x.dtype)):
        scales, own = observe(measure(x, tiling, scheme.sides), state, scheme), False
    output = "NOTHING" if out is None else "VALUES" if scheme.dequantize else "LEVELS"
    levels = scheme.format, scheme.sides, scheme.ties, scheme.lowest, scheme.highest
    extras = seed is not None, own, output, unclipped is not None, tally is not None
    for kernel, walk in _quantizing(tiling, aligned, x.dtype, *levels, *extras):
        job = Job.from_buffer_copy(walk.job)
        job.x = address + walk.start * size
        if out is not None:
            job.out = out.data_ptr() + walk.start * size
        if unclipped is not None:
            job.unclipped = unclipped.data_ptr() + walk.start
        if scales is not None:
            job.scales = scales.data_ptr()
        if state is not None:
            job.state = state.data_ptr()
        if tally is not None:
            job.tally = tally.data_ptr()
        if seed is not None:
            job.seed, job.start = seed.data_ptr(), walk.start
        kernel.launch_struct(x.get_device(), walk.blocks, THREADS, job)


@cache
def _zeroed_words(device: int, stream: int) -> Tensor:
    """Where the blocks of a launch meet. Each launch leaves them zeroed for the stream's next."""
    return torch.zeros(2, dtype=torch.int32, device=torch.device("cuda", device))


@lru_cache(maxsize=4096)
def _measuring(
    tiling: Tiling, aligned: bool, dtype: torch.dtype, sides: int
) -> list[tuple[Kernel, _Walk]]:
    walks = _walks(tiling, _widest_pack(aligned, dtype), reduces=True, own_scales=False)
    for walk in walks:
        walk.job.side = tiling.scales
    return [
        (_kernel(_Variant(_DTYPES[dtype], walk.pack, walk.layout, sides), "measure"), walk)
        for walk in walks
    ]


@lru_cache(maxsize=4096)
def _quantizing(
    tiling: Tiling,
    aligned: bool,
    dtype: torch.dtype,
    format: str,
    sides: int,
    ties: str,
    lowest: float,
    highest: float,
    stochastic: bool,
    own_scales: bool,
    output: str,
    mask: bool,
    tally: bool,
) -> list[tuple[Kernel, _Walk]]:
    def variant(walk: _Walk) -> _Variant:
        group_packs = tiling.length // (walk.pack if walk.layout == "GROUPS" else 1)
        return _Variant(
            _DTYPES[dtype],
            walk.pack,
            walk.layout,
            sides,
            format.upper(),
            int(ties == "half_away"),
            int(stochastic),
            group_packs if own_scales else 0,
            output,
            int(mask),
            int(tally),
        )

    walks = _walks(tiling, _widest_pack(aligned, dtype), tally, own_scales)
    for job in (walk.job for walk in walks):
        job.lowest, job.highest, job.side = lowest, highest, tiling.scales
        job.inverse_highest, job.lowest_ratio = 1 / highest, lowest / highest
    return [(_kernel(variant(walk), "quantize"), walk) for walk in walks]


@cache
def _kernel(variant: _Variant, name: str) -> Kernel:
    return Kernel(variant.source(), name, Job)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _widest_pack(aligned: bool, dtype: torch.dtype) -> int:
    return 16 // dtype.itemsize if aligned else 1


def _fits_one_pass(tiling: Tiling, pack: int) -> bool:
    """Whether one warp, or for columns one block, can find a group's scale as it goes."""
    if not tiling.grouped or tiling.inner > 1:
        return tiling.grouped and tiling.length <= 256
    return tiling.length // (1 if tiling.length % pack else pack) in (1, 2, 4, 8, 16, 32)


def _divisor(value: int) -> Any:
    return Divisor(value=value, inverse=(2**64 - 1) // value)


def _walks(tiling: Tiling, pack: int, reduces: bool, own_scales: bool) -> tuple[_Walk, ...]:
    """The launches that cover a tiling, with packs of `pack` elements where they fit."""
    elements = tiling.elements

    def runs(layout: str, start: int, count: int, pack: int, run: int) -> _Walk:
        blocks = _ceil(count // pack, TILE)
        job = Job(packs=count // pack, run=_divisor(run // pack), count=_divisor(tiling.scales))
        return _Walk(start, pack, layout, min(blocks, REDUCING_BLOCKS) if reduces else blocks, job)

    if not tiling.grouped and tiling.length == 1:
        body = elements - elements % pack
        parts = ((0, body, pack), (body, elements - body, 1))
        return tuple(runs("TENSOR", start, n, width, n) for start, n, width in parts if n)
    if (tiling.inner == 1) == tiling.grouped:
        layout, run = ("GROUPS", tiling.length) if tiling.grouped else ("CHANNELS", tiling.inner)
        return (runs(layout, 0, elements, 1 if run % pack else pack, run),)

    if tiling.grouped:
        slabs, rows, columns, count = tiling.outer, tiling.length, tiling.inner, tiling.inner
        pack = 1 if columns % pack else pack
        if own_scales and rows <= STACK_ROWS:
            pack = min(pack, 4)
            stacks = runs("STACKS", 0, elements, pack, columns)
            return (stacks._replace(blocks=_ceil(tiling.scales // pack, THREADS)),)
    else:
        # Short or odd rows are joined into longer ones, so that every lane has a whole pack.
        slabs, count, pack = 1, tiling.length, 1 if elements % pack else pack
        columns = math.lcm(count, pack * (32 if count < 256 * pack else 1))
        rows = _ceil(elements, columns)
    strips = _ceil(columns // pack, 32)
    wanted = _ceil(REDUCING_BLOCKS if reduces else COLUMN_BLOCKS, slabs * strips)
    chunk = rows if own_scales else 32 * _ceil(rows, 32 * wanted)
    chunks = _ceil(rows, chunk)
    job = Job(packs=elements // pack, count=_divisor(count), width=columns // pack)
    job.rows, job.chunk, job.chunks = rows, chunk, chunks
    return (_Walk(0, pack, "COLUMNS", slabs * chunks * strips, job),)
