"""Launches the CUDA kernels. The three functions here do what their namesakes in `reference` do."""

from __future__ import annotations

import math
import struct
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from opwatch.plugin import Kernel
from opwatch_plugins.fake_quant.scheme import Scheme, Tiling

THREADS = 256
TILE = 4 * THREADS  # packs that a block takes at a time
REDUCING_BLOCKS = 8192  # each block of a reduction ends in atomics, so there are few
COLUMN_BLOCKS = 16384
STACK_ROWS = 16  # of four elements each: as much as fits a thread's registers

_QUANTIZE = files(__package__).joinpath("quantize.cu").read_text(encoding="utf-8")
_OBSERVE = files(__package__).joinpath("observe.cu").read_text(encoding="utf-8")
_observe, _observe_range = Kernel(_OBSERVE, "observe"), Kernel(_OBSERVE, "observe_range")
_OBSERVERS = {"abs_max": 0, "range_abs_max": 1, "moving_average_abs_max": 2, "ema_abs_max": 3}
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
    peaks = torch.zeros(tiling.scales, dtype=torch.int32, device=x.device)
    address, size = x.data_ptr(), x.element_size()
    for kernel, walk in _measuring(tiling, _widest_pack(x), x.dtype):
        job = (address + walk.start * size, 0, 0, 0, peaks.data_ptr(), 0, 0, 0, 0, *walk.words)
        kernel.launch(x.get_device(), walk.blocks, THREADS, job)
    return peaks


def observe(peaks: Tensor, state: Tensor | None, scheme: Scheme) -> Tensor:
    count, device = peaks.numel(), peaks.get_device()
    words = (peaks.data_ptr(), _address(state), count)
    if state is not None and scheme.observer == "range_abs_max":
        _observe_range.launch(device, _ceil(count * 32, THREADS), THREADS, (*words, scheme.window))
    else:
        options = (_OBSERVERS[scheme.observer], _double_word(scheme.rate))
        _observe.launch(device, _ceil(count, THREADS), THREADS, (*words, *options))
    return peaks.view(torch.float32)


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
    pack, size = _widest_pack(x), x.element_size()
    own = scales is None or scheme.blocked
    if own and not _fits_one_pass(tiling, pack):
        scales, own = observe(measure(x, tiling), state, scheme), False
    output = "NOTHING" if out is None else "VALUES" if scheme.dequantize else "LEVELS"
    extras = (output, unclipped is not None, tally is not None)
    for kernel, walk in _quantizing(
        tiling, pack, x.dtype, scheme.format, scheme.rounding, own, *extras
    ):
        job = (
            x.data_ptr() + walk.start * size,
            _address(out) + walk.start * size,
            _address(unclipped) + walk.start,
            _address(scales),
            0,
            _address(state),
            _address(tally),
            *_range_words(scheme.lowest, scheme.highest),
            *walk.words,
        )
        kernel.launch(x.get_device(), walk.blocks, THREADS, job)


@lru_cache(maxsize=4096)
def _measuring(tiling: Tiling, pack: int, dtype: torch.dtype) -> list[tuple[Kernel, _Walk]]:
    return [
        (_kernel(_Variant(_DTYPES[dtype], walk.pack, walk.layout), "measure"), walk)
        for walk in _walks(tiling, pack, reduces=True, own_scales=False)
    ]


@lru_cache(maxsize=4096)
def _quantizing(
    tiling: Tiling,
    pack: int,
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

    walks = _walks(tiling, pack, tally, own_scales)
    return [(_kernel(variant(walk), "quantize"), walk) for walk in walks]


@cache
def _kernel(variant: _Variant, name: str) -> Kernel:
    return Kernel(variant.source(), name)


@cache
def _range_words(lowest: float, highest: float) -> tuple[int, ...]:
    return struct.unpack("2q", struct.pack("4f", lowest, highest, 1 / highest, lowest / highest))


@cache
def _double_word(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _widest_pack(x: Tensor) -> int:
    return 1 if x.data_ptr() % 16 else 16 // x.element_size()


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
