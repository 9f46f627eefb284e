"""The events of `dump`, for the manual and the tests. Not public, nor used to log."""

from typing import Literal

from pydantic import BaseModel, Field

from opwatch.plugin import WarningEvent


class Summary(BaseModel):
    """The monitor leaves."""

    event: Literal["dump_summary"]
    level: Literal["info"]
    samples: int = Field(description="The sample records that were queued.")
    params: int = Field(description="The parameter records that were queued.")
    dropped_samples: int = Field(description="The sample records that were dropped.")
    dropped_params: int = Field(description="The parameter records that were dropped.")
    left_out: int = Field(description="The selected values that could not be dumped.")
    batches_without_ids: int = Field(description="The batches that `hash` passed over.")


class DumpStopped(WarningEvent):
    """A write fails or `max_bytes` is reached. Training goes on."""

    event: Literal["dump_stopped"]
    reason: Literal["write_failed", "max_bytes"] = Field(description="Which of the two.")


class Dropped(WarningEvent):
    """The first record is dropped."""

    event: Literal["dump_dropped"]


class LeftOut(WarningEvent):
    """A selected value [cannot be dumped](dump.md#fields), and training goes on."""

    event: Literal["dump_left_out"]
    name: str = Field(description="The value's name.")


class WithoutIds(WarningEvent):
    """`hash` first meets a batch whose ids are not known."""

    event: Literal["dump_without_ids"]
