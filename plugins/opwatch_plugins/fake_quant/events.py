"""The events of `fake_quant`, for the manual and the tests. Not public, nor used to log."""

from typing import Any, Literal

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


class Sweep(BaseModel):
    """What quantizing one tensor alone did in the [sweep](fake_quant.md#the-sweep), as a mean."""

    event: Literal["quant_sweep"]
    level: Literal["info"]
    name: str = Field(description="The tensor.")
    rule: int = Field(description="The index of its rule.")
    format: str = Field(description="Its format.")
    bits: int = Field(description="The width of an element.")
    elements: int = Field(description="Its elements in one call.")
    batches: int = Field(description="The calls of the model that it was measured in.")
    kl: float | None = Field(
        description="The KL divergence from the unquantized output, in nats for each position; "
        "null unless the output has logits."
    )
    output_error: float = Field(
        description="The sum of the output's squared changes over that of its squared values."
    )
    loss_change: float | None = Field(description="Null unless the model returns its loss.")
    snr_db: float = Field(description="The tensor's own, as in `quant_stats`.")


class SweepEnd(BaseModel):
    """Follows the `quant_sweep` events of one model."""

    event: Literal["quant_sweep_end"]
    level: Literal["info"]
    batches: int = Field(description="The calls of the model that were measured.")
    forward_passes: int = Field(description="Those that the sweep made.")
    loss: float | None = Field(description="The unquantized model's, if it returns one.")
    rules: list[dict[str, Any]] = Field(description="The rules that were swept.")


class Export(BaseModel):
    """The [export](fake_quant.md#saving-the-model) was written at the end of the run."""

    event: Literal["quant_export"]
    level: Literal["info"]
    path: str = Field(description="The file or folder.")


class RuleUnused(_RuleWarning):
    """Earlier rules took every tensor of a rule, or it met no floating-point one."""

    event: Literal["quant_rule_unused"]


class OptionUnused(_RuleWarning):
    """A rule sets a `rate` or `window` that its observer does not use."""

    event: Literal["quant_option_unused"]


class MaskSelected(_RuleWarning):
    """A rule has no `#` and takes a tensor with `mask` in its name."""

    event: Literal["quant_mask_selected"]


class TensorWrecked(_RuleWarning):
    """A rule leaves [little of a tensor](fake_quant.md#events). The message gives the cure."""

    event: Literal["quant_tensor_wrecked"]
    names: list[str] = Field(description="The tensors, the worst first.")


class ExportInexact(_RuleWarning):
    """A rule for activations has `narrow_range`, which compressed-tensors lacks."""

    event: Literal["quant_export_inexact"]


class SweepIncomplete(WarningEvent):
    """The model raised in the sweep, or its unquantized result was not finite."""

    event: Literal["quant_sweep_incomplete"]


class NotStarted(WarningEvent):
    """The run ended before `start_step`."""

    event: Literal["quant_not_started"]


class ExportFailed(WarningEvent):
    """The disk did not take the export at the run's end. An earlier file stays as it was."""

    event: Literal["quant_export_failed"]
