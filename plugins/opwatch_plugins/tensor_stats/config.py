"""The options of `tensor_stats`."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from opwatch.plugin import Selector


class TensorStatsConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_default=True)

    select: list[Selector] = Field(
        ["param:*", "param_grad:*"],  # type: ignore[list-item]
        min_length=1,
        description="The tensors to describe.",
    )
    every_steps: int = Field(1, ge=1, description="Steps 0, N, 2N, ... are recorded.")
    histogram: bool = Field(False, description="Count the values at each binary exponent.")
    fingerprint: bool = Field(False, description="Hash the bits, to compare runs.")
    warnings: bool = Field(True, description="Log early warnings.")
    evaluation: bool = Field(False, description="Record evaluation batches too.")
    format: Literal["auto", "events", "parquet"] = Field(
        "auto", description="`auto` logs events unless there are too many."
    )
    flush_seconds: float = Field(
        10.0,
        gt=0,
        le=86400,
        description="The seconds that a record may wait before it is in Parquet.",
    )
    tensorboard: bool = Field(False, description="Also write TensorBoard files.")
