"""The options of `nan_check`."""

from __future__ import annotations

from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from opwatch.plugin import Schedule

Phase = Literal["forward", "backward", "optimizer", "input"]


class NanCheckConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    mode: Literal["every_op", "replay"] = Field(
        "every_op", description="`replay` checks each step once, and runs a bad one again."
    )
    action: Literal["raise", "warn", "skip"] = Field("raise", description="What a finding does.")
    only_ruin: bool = Field(
        False,
        description="Only warn of a bad loss or buffer while the gradients are finite, and of an "
        "update that a loss scaler withholds itself, up to `max_skips` in a row.",
    )
    strict: bool = Field(False, description="Report any non-finite output, harmless ones too.")
    max_skips: int = Field(10, ge=1, description="After this many skips in a row, raise.")
    ops: list[str] = Field(["*"], min_length=1, description="Globs of the ops to check.")
    skip_ops: list[str] = Field([], description="Globs of ops to leave out.")
    modules: list[str] = Field(["*"], min_length=1, description="Globs of the modules to check.")
    skip_modules: list[str] = Field([], description="Globs of modules to leave out.")
    phases: list[Phase] = Field(
        ["forward", "backward", "optimizer", "input"],
        min_length=1,
        description="The phases in which a birth counts.",
    )
    start_step: int = Field(0, ge=0, description="The first step to check.")
    end_step: int | None = Field(None, ge=0, description="The first step not to check any more.")
    bundle_mb: float = Field(
        256, ge=0, allow_inf_nan=False, description="The cap on a bundle's tensors; 0 saves none."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.strict and self.mode == "replay":
            raise ValueError(
                "strict needs mode: every_op, since replay sees no op of a healthy step"
            )
        _ = self.covers  # A schedule refuses a range without steps.
        return self

    @cached_property
    def covers(self) -> Schedule:
        return Schedule(self.start_step, self.end_step)
