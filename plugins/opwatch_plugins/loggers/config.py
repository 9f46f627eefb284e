"""The options of `loggers`."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class LoggersConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    to: Literal["auto", "wandb", "mlflow", "trainer", "tensorboard"] = Field(
        "auto",
        description="`auto` takes the open runs of W&B and MLflow, else a trainer's loggers, else "
        "TensorBoard.",
    )
    every_steps: int = Field(1, ge=1, description="The signals of steps 0, N, 2N, ... are sent.")
    stats_every_steps: int = Field(
        50, ge=1, description="How often each tensor's latest statistics are sent."
    )
    tensorboard_dir: Path | None = Field(
        None, description="The default is the plugin's folder in the run folder."
    )
    wandb_commit: bool = Field(
        False,
        description="Give each step a row of its own, which advances W&B's own step. Otherwise the "
        "values join the script's next row.",
    )
