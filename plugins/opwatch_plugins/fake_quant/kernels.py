"""Launches the CUDA kernels. The public functions do what their namesakes in `reference` do."""

from __future__ import annotations

import math
import struct
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from opwatch.plugin import Kernel, raw_stream
from opwatch_plugins.fake_quant.scheme import Scheme, Tiling

THREADS = 256
TILE = 4 * THREADS  # packs that a block takes at a time
REDUCING_BLOCKS = 8192  # each block of a reduction ends in atomics, so there are few
COLUMN_BLOCKS = 16384
STACK_ROWS = 16  # of four elements each: as much as fits a thread's registers

_QUANTIZE = files(__package__).joinpath("quantize.cu").read_text(encoding="utf-8")
_WINDOW = files(__package__).joinpath("window.cu").read_text(encoding="utf-8")
_observe, _observe_range = Kernel(_QUANTIZE, "observe"), Kernel(_WINDOW, "observe_range")
_OBSERVERS = {"abs_max": 0, "moving_average_abs_max": 1, "ema_abs_max": 2}
_DTYPES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}


class _Variant(NamedTuple):
    """The names that `quantize.cu` wants defined."""

    dtype: str
    pack: int
    layout: str
    format: str = "INT"
    half_away: int = 0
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
    words: tuple[int, ...]  # the end of a `Job`, from `packs` on


def measure(x: Tensor, tiling: Tiling) -> Tensor:
    peaks = x.new_zeros(tiling.scales, dtype=torch.int32)
    address, size = x.data_ptr(), x.element_size()
    for kernel, walk in _measuring(tiling, address % 16 == 0, x.dtype):
        job = (address + walk.start * size, 0, 0, 0, peaks.data_ptr(), *(0,) * 6, *walk.words)
        kernel.launch(x.get_device(), walk.blocks, THREADS, job)
    return peaks


def observe(peaks: Tensor, state: Tensor | None, scheme: Scheme) -> Tensor:
    count, device = peaks.numel(), peaks.get_device()
    words = (peaks.data_ptr(), 0 if state is None else state.data_ptr(), count)
    if state is not None and scheme.observer == "range_abs_max":
        _observe_range.launch(device, _ceil(count * 32, THREADS), THREADS, (*words, scheme.window))
    else:
        options = _observer_words(scheme.observer, scheme.rate)
        _observe.launch(device, _ceil(count, THREADS), THREADS, (*words, *options))
    return peaks.view(torch.float32)


def measure_and_observe(x: Tensor, tiling: Tiling, state: Tensor | None, scheme: Scheme) -> Tensor:
    """One launch in place of three for a single scale, where the host's time counts most."""
    address, device = x.data_ptr(), x.get_device()
    launches = _measuring(tiling, address % 16 == 0, x.dtype)
    kernel, walk = launches[0]
    single = len(launches) == 1 and walk.layout == "TENSOR" and scheme.observer in _OBSERVERS
    # A CUDA graph may be replayed on any stream, so it cannot borrow one's words.
    if not single or torch.cuda.is_current_stream_capturing():
        return observe(measure(x, tiling), state, scheme)
    scale = x.new_empty(1, dtype=torch.float32)
    words = _zeroed_words(device, raw_stream(device))
    pointers = (scale.data_ptr(), words.data_ptr(), 0 if state is None else state.data_ptr(), 0)
    options = _observer_words(scheme.observer, scheme.rate)
    job = (address, 0, 0, *pointers, 0, 0, *options, *walk.words)
    kernel.launch(device, walk.blocks, THREADS, job)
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
) -> None:
    address, size = x.data_ptr(), x.element_size()
    aligned, own = address % 16 == 0, scales is None or scheme.blocked
    if own and not _fits_one_pass(tiling, _widest_pack(aligned, x.dtype)):
        scales, own = observe(measure(x, tiling), state, scheme), False
    output = "NOTHING" if out is None else "VALUES" if scheme.dequantize else "LEVELS"
    extras = (own, output, unclipped is not None, tally is not None)
    for kernel, walk in _quantizing(
        tiling, aligned, x.dtype, scheme.format, scheme.rounding, *extras
    ):
        job = (
            address + walk.start * size,
            0 if out is None else out.data_ptr() + walk.start * size,
            0 if unclipped is None else unclipped.data_ptr() + walk.start,
            0 if scales is None else scales.data_ptr(),
            0,
            0 if state is None else state.data_ptr(),
            0 if tally is None else tally.data_ptr(),
            *_range_words(scheme.lowest, scheme.highest),
            0,
            0,
            *walk.words,
        )
        kernel.launch(x.get_device(), walk.blocks, THREADS, job)


@cache
def _zeroed_words(device: int, stream: int) -> Tensor:
    """Where the blocks of a launch meet. Each launch leaves them zeroed for the stream's next."""
    return torch.zeros(2, dtype=torch.int32, device=torch.device("cuda", device))


@lru_cache(maxsize=4096)
def _measuring(tiling: Tiling, aligned: bool, dtype: torch.dtype) -> list[tuple[Kernel, _Walk]]:
    return [
        (_kernel(_Variant(_DTYPES[dtype], walk.pack, walk.layout), "measure"), walk)
        for walk in _walks(tiling, _widest_pack(aligned, dtype), reduces=True, own_scales=False)
    ]


@lru_cache(maxsize=4096)
def _quantizing(
    tiling: Tiling,
    aligned: bool,
    dtype: torch.dtype,
    format: str,
    rounding: str,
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
            format.upper(),
            int(rounding == "half_away"),
            group_packs if own_scales else 0,
            output,
            int(mask),
            int(tally),
        )

    walks = _walks(tiling, _widest_pack(aligned, dtype), tally, own_scales)
    return [(_kernel(variant(walk), "quantize"), walk) for walk in walks]


@cache
def _kernel(variant: _Variant, name: str) -> Kernel:
    return Kernel(variant.source(), name)


@cache
def _range_words(lowest: float, highest: float) -> tuple[int, ...]:
    return struct.unpack("2q", struct.pack("4f", lowest, highest, 1 / highest, lowest / highest))


@cache
def _observer_words(observer: str, rate: float) -> tuple[int, ...]:
    # range_abs_max comes here only without a state, and then every observer is abs_max.
    return _OBSERVERS.get(observer, 0), *struct.unpack("q", struct.pack("d", rate))


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _widest_pack(aligned: bool, dtype: torch.dtype) -> int:
    return 16 // dtype.itemsize if aligned else 1


def _fits_one_pass(tiling: Tiling, pack: int) -> bool:
    """Whether one warp, or for columns one block, can find a group's scale as it goes."""
    if not tiling.grouped or tiling.inner > 1:
        return tiling.grouped and tiling.length <= 256
    return tiling.length // (1 if tiling.length % pack else pack) in (1, 2, 4, 8, 16, 32)


def _divisor(value: int) -> tuple[int, ...]:
    return struct.unpack("2q", struct.pack("2Q", value, (2**64 - 1) // value))


def _walks(tiling: Tiling, pack: int, reduces: bool, own_scales: bool) -> tuple[_Walk, ...]:
    """The launches that cover a tiling, with packs of `pack` elements where they fit."""
    elements = tiling.elements

    def runs(layout: str, start: int, count: int, pack: int, run: int) -> _Walk:
        blocks = _ceil(count // pack, TILE)
        words = (count // pack, *_divisor(run // pack), *_divisor(tiling.scales), 0, 0, 0, 0)
        return _Walk(
            start, pack, layout, min(blocks, REDUCING_BLOCKS) if reduces else blocks, words
        )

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
    words = (elements // pack, 0, 0, *_divisor(count), columns // pack, rows, chunk, chunks)
    return (_Walk(0, pack, "COLUMNS", slabs * chunks * strips, words),)
