"""The events of `fake_quant`, for the manual and the tests. Not public, nor used to log."""

from typing import Literal

from pydantic import BaseModel, Field

from opwatch.plugin import WarningEvent


class _RuleWarning(WarningEvent):
    rule: int = Field(description="The rule's index.")


class Stats(BaseModel):
    """What one tensor lost in a [reporting step](fake_quant.md#events)."""

    event: Literal["quant_stats"]
    level: Literal["info"]
    name: str = Field(description="The tensor, like `param:h.0.mlp.c_fc.weight`.")
    rule: int = Field(description="The index of its rule.")
    format: str = Field(description="Its [format](fake_quant.md#formats).")
    bits: int = Field(description="The width of an element.")
    calls: int = Field(description="This rank's calls in the step. A weight is counted once.")
    elements: int = Field(description="The elements of those calls.")
    nonfinite: int = Field(description="Those that were NaN or infinite.")
    scale: float = Field(description="The largest scale over channels, groups, blocks and calls.")
    scale_min: float = Field(description="The smallest.")
    snr_db: float = Field(
        description="10 log10 of the sum of squared values over the sum of squared errors; "
        '`"inf"` if nothing is lost.'
    )
    clipped_fraction: float = Field(description="The share of finite values beyond the range.")
    flushed_fraction: float = Field(
        description="The share of finite values that were not zero and became zero."
    )


class Export(BaseModel):
    """The [export](fake_quant.md#export) was written at the end of the run."""

    event: Literal["quant_export"]
    level: Literal["info"]
    path: str = Field(description="The file.")


class RuleUnused(_RuleWarning):
    """Earlier rules took every tensor of a rule, or it met no floating-point one."""

    event: Literal["quant_rule_unused"]


class OptionUnused(_RuleWarning):
    """A rule sets a `rate` or `window` that its observer does not use."""

    event: Literal["quant_option_unused"]


class MaskSelected(_RuleWarning):
    """A rule has no `#` and takes a tensor with `mask` in its name."""

    event: Literal["quant_mask_selected"]


class NotStarted(WarningEvent):
    """The run ended before `start_step`."""

    event: Literal["quant_not_started"]


class ExportFailed(WarningEvent):
    """The disk did not take the export at the run's end. An earlier file stays as it was."""

    event: Literal["quant_export_failed"]
