"""The options of the `fake_quant` plugin."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from opwatch_plugins.fake_quant.compressed_rules import why_not
from opwatch_plugins.fake_quant.rule import Rule

COMPRESSED = "compressed-tensors"


class SweepOptions(BaseModel):
    """How to measure what each tensor alone does to the model's result."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    batches: int = Field(default=2, ge=1, description="The first calls of the model to measure on.")
    logits: bool | None = Field(
        default=None,
        description="Whether the output has logits along its last axis. Null goes by its name.",
    )


class FakeQuantConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    rules: list[Rule] = Field(min_length=1, description="The first that matches a tensor wins.")
    start_step: int = Field(default=0, ge=0, description="The first step that is quantized.")
    freeze_step: int | None = Field(
        default=None, ge=0, description="The first step in which observers stand still."
    )
    apply: bool = Field(default=True, description="False measures without changing training.")
    every_steps: int | None = Field(
        default=100, ge=1, description="Steps between quant_stats events; null for none."
    )
    share_scales: bool = Field(
        default=False, description="Data-parallel ranks agree on the scales of activations."
    )
    sweep: bool | SweepOptions = Field(
        default=False, description="Measures what quantizing each tensor alone does to the output."
    )
    export: bool | Literal["compressed-tensors"] = Field(
        default=False,
        description="When the run ends, writes scales and quantized weights, or a packed model.",
    )
    export_path: Path | None = Field(
        default=None, description="Where to, in place of the plugin's folder of the run."
    )

    @model_validator(mode="after")
    def _check_export(self) -> Self:
        if self.export_path is not None and not self.export:
            raise ValueError(f"export_path needs export: true or export: {COMPRESSED}")
        for index, rule in enumerate(self.rules if self.export == COMPRESSED else ()):
            if reason := why_not(rule):
                raise ValueError(f"rule {index} ({rule.select}) cannot be exported: {reason}")
        return self

    def first_match(self, name: str) -> int | None:
        """The rule for a tensor that no forward pass has met, going by its name."""
        kind, _, rest = name.partition(":")
        path, _, key = rest.partition("#")
        for index, rule in enumerate(self.rules):
            select = rule.select
            matches = select.matches(path) or select.matches(path.rstrip("'"))  # a second model's
            if select.kind == kind and matches and select.pick in (None, key or "0"):
                return index
        return None
