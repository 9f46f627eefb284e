"""The options of the balance plugin."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Cost(BaseModel):
    """A sample of length L costs `linear * L + quadratic * L**2`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    linear: float = Field(
        default=1.0, ge=0, le=1e30, description="The cost of each token, as in an MLP"
    )
    quadratic: float = Field(
        default=0.0, ge=0, le=1e30, description="The cost of each pair of tokens, as in attention"
    )

    @model_validator(mode="after")
    def _not_free(self) -> Self:
        if not (self.linear or self.quadratic):
            raise ValueError("linear and quadratic cannot both be 0")
        return self


class BalanceConfig(BaseModel):
    """Move samples between ranks, and weight each rank's loss to match."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    strategy: Literal["even", "cost", "fill_empty"] = Field(
        "even", description="Even out sample counts, even out costs, or only fill empty ranks"
    )
    length: str | None = Field(None, description="The field of sample lengths, or a ragged field")
    mask: str | None = Field(None, description="The field that is nonzero at a sample's tokens")
    cost: Cost = Field(default_factory=Cost, description="A sample's cost, from its length")
    padded: bool = Field(False, description="Each sample costs as much as its batch's longest")
    weight_by: Literal["samples", "tokens"] = Field(
        "samples", description="What the loop's loss is a mean over"
    )
    labels: str | None = Field(None, description="The field whose entries are the valid tokens")
    ignore_index: int = Field(-100, description="The label that is no valid token")
    label_shift: int = Field(0, ge=0, description="Leading positions that the loss leaves out")
    accumulation: int = Field(1, ge=1, description="Batches in one update")
    pad: dict[str, int | float] = Field(
        default_factory=dict, description="The pad value of each field whose width varies"
    )
    pad_side: Literal["right", "left"] = Field("right", description="Where the padding goes")
    timeout: float = Field(600.0, gt=0, le=1e7, description="Seconds to wait for another rank")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        measured = self.length is not None or self.mask is not None
        if self.length is not None and self.mask is not None:
            raise ValueError("give length or mask, not both")
        if self.strategy == "cost" and not measured:
            raise ValueError("strategy: cost needs length or mask, the field to measure")
        if self.padded and not measured:
            raise ValueError("padded needs length or mask, the field to measure")
        if self.weight_by == "tokens" and not measured and self.labels is None:
            raise ValueError("weight_by: tokens needs labels, mask or length, the field to count")
        if self.weight_by == "samples" and (self.labels is not None or self.label_shift):
            raise ValueError("labels and label_shift count tokens, so they need weight_by: tokens")
        return self
