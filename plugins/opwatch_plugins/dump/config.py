"""The options of `dump`."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationInfo, model_validator

from opwatch.plugin import Schedule, Selector
from opwatch_plugins.dump.parquet import KEY_COLUMNS, LOSS_SCALE


class DumpConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    mode: Literal["all", "hash", "random", "simple"] = Field(
        "all", description="How samples are chosen."
    )
    interval: int = Field(
        10000, ge=1, lt=2**63, description="`hash` and `random` keep one sample in this many."
    )
    fields: dict[str, Selector] = Field(
        {}, description="Each field's name, and the tensor to dump, with a row for each sample."
    )
    params: list[str] = Field([], description="Globs of the names of the parameters to dump.")
    every_steps: int = Field(
        1, ge=1, description="Dumps one step in this many, counted from `start_step`."
    )
    start_step: int = Field(0, ge=0, description="The first step to dump.")
    end_step: int | None = Field(None, ge=0, description="The first step not to dump any more.")
    evaluation: bool = Field(True, description="Whether evaluation batches are dumped too.")
    format: Literal["parquet", "text"] = Field(
        "parquet", description="The files' format; `text` is Paddle's."
    )
    max_bytes: ByteSize | None = Field(
        None,
        gt=0,
        description="The dump stops when a rank's files, of all attempts, reach this size.",
    )
    queue_bytes: ByteSize = Field(
        ByteSize(256 << 20),
        gt=0,
        description="The cap on the records that wait in host memory for the writer.",
    )
    when_full: Literal["wait", "drop"] = Field(
        "wait", description="Whether a full queue makes training wait, or drops records."
    )
    flush_seconds: float = Field(
        3.0,
        gt=0,
        le=86400,
        description="The seconds that a record may wait before it is in a file.",
    )

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        run = (info.context or {}).get("run")
        if self.mode == "hash" and run is not None and run.sample_id is None:
            raise ValueError(
                "mode: hash picks samples by their ids; set the top-level sample_id to the batch "
                "key that holds them"
            )
        if not self.fields and not self.params:
            raise ValueError("there is nothing to dump: give fields, params or both")
        self.schedule()  # It refuses a range without steps.
        self._check_names()
        return self

    def _check_names(self) -> None:
        taken = {*KEY_COLUMNS.names, LOSS_SCALE}
        for name in self.fields:
            if not name or not name.isprintable():
                raise ValueError(f"the field name {name!r} must be printable text")
            if self.format == "text" and ":" in name:
                raise ValueError(f"the field name {name!r} has a colon, which ends a name in text")
            if self.format == "parquet" and name.lower() in taken:  # SQL ignores case
                raise ValueError(f"the column {name.lower()!r} exists; rename the field {name!r}")
            taken.add(name.lower())

    def schedule(self) -> Schedule:
        return Schedule(self.start_step, self.end_step, self.every_steps)
