"""What a quantizer does: its number format, its observer and which elements share a scale."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from opwatch import ConfigError

MAX_WINDOW = 1 << 24  # the position in the window is kept in a float32


class QuantizerError(ConfigError, ValueError):
    """An option is wrong, or does not fit the tensor that it is used on."""


class Minifloat(NamedTuple):
    """A small floating-point type, with subnormals."""

    bits: int
    mantissa_bits: int
    smallest_normal: float
    largest: float


E4M3 = Minifloat(8, 3, 2.0**-6, 448.0)
E5M2 = Minifloat(8, 2, 2.0**-14, 57344.0)
E2M1 = Minifloat(4, 1, 1.0, 6.0)
ELEMENTS = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2, "mxfp8": E4M3, "mxfp4": E2M1, "nvfp4": E2M1}
BLOCK_SIZES = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}

Format = Literal["int", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4", "nvfp4"]
Observer = Literal["abs_max", "range_abs_max", "moving_average_abs_max", "ema_abs_max"]
Rounding = Literal["half_away", "half_even", "stochastic"]


class Tiling(NamedTuple):
    """A tensor's memory as an array of shape (outer, length, inner).

    A group is one line along `length`. Otherwise each index of `length` has one scale.
    """

    outer: int
    length: int
    inner: int
    grouped: bool

    @property
    def scales(self) -> int:
        return self.outer * self.inner if self.grouped else self.length

    @property
    def elements(self) -> int:
        return self.outer * self.length * self.inner

    def whole(self) -> Tiling:
        """The same memory under one scale."""
        return Tiling(1, 1, self.elements, False)


class Scheme(BaseModel):
    """The options that `FakeQuantizer` and a rule have in common."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    bits: int = Field(default=8, description="The width of an integer, from 2 to 16.")
    format: Format = Field(default="int", description="The number format.")
    observer: Observer = Field(default="abs_max", description="How the scale follows the data.")
    rounding: Rounding = Field(
        default="half_away", description="Where a symmetric integer's ties go, or stochastic."
    )
    symmetric: bool = Field(default=True, description="False gives integers a zero point.")
    narrow_range: bool = Field(default=True, description="Leaves out the most negative integer.")
    axis: int | None = Field(
        default=None, description="Has one scale for each index, or has groups or blocks along it."
    )
    group_size: int | None = Field(default=None, description="The elements that share a scale.")
    window: int = Field(default=10000, description="The calls that range_abs_max looks back on.")
    rate: float = Field(default=0.9, description="The weight of history in the two averages.")
    dequantize: bool = Field(default=True, description="False gives the levels themselves.")
    zero_clipped_grad: bool = Field(
        default=False, description="Zeroes the gradient where a value was clipped."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if fault := self.fault():
            raise ValueError(fault)
        return self

    def changed(self, **options: Any) -> Self:
        """A copy with other options. `model_copy` would keep what was cached from the old ones."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | options)

    def fault(self) -> str | None:
        """What is wrong with these options, whatever the tensor."""
        if not 2 <= self.bits <= 16:
            return f"bits must be from 2 to 16, not {self.bits}"
        if self.bits not in (8, self.width):
            return f"{self.format} has {self.width} bits, not {self.bits}: leave bits out"
        if not self.symmetric and self.format != "int":
            return f"only integers have zero points, not {self.format}: leave symmetric out"
        if self.group_size is not None and self.group_size < 1:
            return f"group_size must be at least 1, not {self.group_size}"
        if self.group_size not in (None, self.group):
            return f"{self.format} has blocks of {self.group}, not group_size {self.group_size}"
        if not 1 <= self.window <= MAX_WINDOW:
            return f"window must be from 1 to {MAX_WINDOW}, not {self.window}"
        if not 0 <= self.rate <= 1:
            return f"rate must be from 0 to 1, not {self.rate}"
        if self.microscaled and self.observer != "abs_max":
            return f"{self.format} scales each block by its own values: leave observer out"
        return None

    @cached_property
    def width(self) -> int:
        """The bits of one element."""
        return self.bits if self.format == "int" else ELEMENTS[self.format].bits

    @cached_property
    def highest(self) -> float:
        """The highest level, which stands for the scale."""
        if self.format == "int":
            return 2.0 ** (self.bits - 1) - 1
        return ELEMENTS[self.format].largest

    @cached_property
    def lowest(self) -> float:
        narrow = self.format != "int" or (self.narrow_range and self.symmetric)
        return -self.highest - (not narrow)

    @cached_property
    def sides(self) -> int:
        """A range has one scale or, with a zero point, one above zero and then one below."""
        return 1 if self.symmetric else 2

    @cached_property
    def ties(self) -> Rounding:
        """How it rounds to the nearest level, as a stochastic scheme does outside training."""
        away = self.format == "int" and self.symmetric and self.rounding == "half_away"
        return "half_away" if away else "half_even"

    @cached_property
    def group(self) -> int | None:
        """The elements in a group or block."""
        return BLOCK_SIZES.get(self.format, self.group_size)

    @cached_property
    def blocked(self) -> bool:
        """Whether the format itself gives each block a scale, from the block's own values."""
        return self.format in BLOCK_SIZES

    @cached_property
    def microscaled(self) -> bool:
        """Whether block scales are the only scales, so that there is nothing to observe."""
        return self.format in ("mxfp8", "mxfp4")

    @cached_property
    def state_rows(self) -> int:
        """The numbers that the observer keeps for each scale. The first is the scale itself."""
        if self.observer == "range_abs_max":
            return 2 + self.window  # the next position, then the window
        # The moving average keeps its sum and its weight; the EMA, whether it has begun.
        return {"abs_max": 1, "ema_abs_max": 2, "moving_average_abs_max": 3}[self.observer]

    def tile(
        self, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> tuple[Tiling, tuple[int, ...]]:
        """The tiling of a dense tensor, and the shape of the scales that it has."""
        return _tile(shape, strides, self.axis, self.group, self.format)


@lru_cache(maxsize=4096)
def _tile(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    axis: int | None,
    group: int | None,
    format: Format,
) -> tuple[Tiling, tuple[int, ...]]:
    elements = math.prod(shape)
    if axis is None and group is None:
        return Tiling(1, 1, elements, False), ()
    axis = -1 if axis is None else axis
    if not -len(shape) <= axis < len(shape):
        raise QuantizerError(f"axis {axis} is out of range for the shape {list(shape)}")
    axis %= len(shape)
    length = shape[axis]
    if group is None:
        inner = strides[axis] if length > 1 else elements
        return Tiling(elements // (length * inner or 1), length, inner, False), (length,)
    if length % group:
        size = f"{format}'s block size" if format in BLOCK_SIZES else "group_size"
        raise QuantizerError(
            f"{size} {group} does not divide {length}, the length of axis {axis} "
            f"in the shape {list(shape)}"
        )
    inner = math.prod(shape[axis + 1 :])
    tiling = Tiling(elements // (group * inner or 1), group, inner, True)
    return tiling, (*shape[:axis], length // group, *shape[axis + 1 :])
