"""The options of `spike_check`."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class SpikeCheckConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    action: Literal["warn", "skip", "raise"] = Field(
        "warn", description="What to do with a step whose loss or gradient norm spikes."
    )
    prove: bool = Field(True, description="Run a spike's step again, with and without its samples.")
    samples_mb: float = Field(
        256, ge=0, description="The most that a rank stores of samples' losses in one attempt."
    )
    bundle_mb: float = Field(
        64, ge=0, description="The most that a spike's bundle may hold. With 0, none is saved."
    )
