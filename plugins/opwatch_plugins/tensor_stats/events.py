"""The events of `tensor_stats`, for the manual and the tests. Not public, nor used to log."""

from typing import Literal

from pydantic import BaseModel, Field

from opwatch.plugin import WarningEvent


class Record(BaseModel):
    """The [record](tensor_stats.md#records) of one tensor and call."""

    event: Literal["tensor_stats"]
    level: Literal["info"]
    position: int = Field(
        description="Execution order within the step. Training and evaluation count separately."
    )
    name: str = Field(description="The tensor, like `module:h.0.mlp`.")
    kind: str = Field(description="Its kind of selector, like `module`.")
    call: int = Field(description="Numbers a module's calls, from 0.")
    training: bool = Field(description="False for evaluation.")
    loss_scale: float | None = Field(description="GradScaler's scale. `grad:` values include it.")
    dtype: str = Field(description="Like `bfloat16`.")
    shape: list[int] = Field(description="Under FSDP2, that of the whole tensor.")
    numel: int = Field(description="The real numbers that were read.")
    min: float = Field(description="Of the finite values; NaN if there are none.")
    max: float = Field(description="Likewise.")
    mean: float = Field(description="Likewise.")
    std: float = Field(description="Likewise. It divides by their count.")
    l2: float = Field(description="The norm of the finite values; 0 if there are none.")
    num_zero: int = Field(description="Zeros of either sign.")
    num_nan: int = Field(description="NaNs.")
    num_inf: int = Field(description="Infinities of either sign.")
    fp16_overflow: int = Field(
        description="Finite values that float16 would round to infinity: 65520 and up."
    )
    fp16_flush: int = Field(
        description="Nonzero values that float16 would round to zero: 2⁻²⁵ and below."
    )
    fp8_overflow: int = Field(description="Finite values too large for float8 e4m3: above 464.")
    fp8_flush: int = Field(description="Nonzero values too small for it: 2⁻¹⁰ and below.")
    fingerprint: str = Field(
        "",
        description="With the option `fingerprint`: 16 hex digits that depend on each element's "
        "bits and row-major position, but not on device or strides. It is not cryptographic.",
    )
    histogram: list[int] = Field(
        [],
        description="With the option `histogram`: entry i counts the finite values with "
        "floor(log2 |x|) = `histogram_start` + i.",
    )
    histogram_start: int = Field(
        0, description="The first exponent. Exponents are clamped to float32's, -149 to 127."
    )


class EarlyWarning(WarningEvent):
    """A [check](tensor_stats.md#early-warnings) finds that the run is going wrong."""

    event: Literal["early_warning"]
    kind: Literal[
        "loss_spike",
        "exploding_gradients",
        "vanishing_gradients",
        "dead_layer",
        "unchanged_parameter",
        "float16_headroom",
    ] = Field(description="The check.")
    names: list[str] = Field(description="The tensors.")
    value: float | None = Field(description="What was measured, where that applies.")
    expected: float | None = Field(description="What it was held against.")


class Files(BaseModel):
    """Records begin to go to Parquet."""

    event: Literal["tensor_stats_files"]
    level: Literal["info"]
    folder: str = Field(description="Their folder, within the run folder.")


class Unreadable(WarningEvent):
    """A selected value has no numbers to read, or no memory is left to scan it. Once per name."""

    event: Literal["tensor_stats_unreadable"]
    name: str = Field(description="The value's name.")


class StatsStopped(WarningEvent):
    """A file cannot be written. Training goes on."""

    event: Literal["tensor_stats_stopped"]
