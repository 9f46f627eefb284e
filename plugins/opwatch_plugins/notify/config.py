"""The options of `notify`."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Format = Literal["json", "slack", "discord"]
Topic = Literal["problem", "finding", "crash", "stall", "end"]


class NotifyConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # The plugin checks it, since a mistake here would be quoted, and may be the address itself.
    url_env: str = Field(
        "OPWATCH_WEBHOOK_URL", description="The environment variable with the webhook's address."
    )
    format: Literal["auto", Format] = Field(
        "auto", description="`auto` knows Slack's and Discord's addresses, and is else `json`."
    )
    events: list[Topic] = Field(
        ["problem", "finding", "crash", "stall"], min_length=1, description="What is posted."
    )
    name: str | None = Field(None, description="What messages call the run, if not by its folder.")
    sample_text: bool = Field(False, description="Also post the text of the samples.")
    min_interval_seconds: float = Field(
        60, ge=0, le=86400, description="What comes sooner after a message waits for the next."
    )
    stall_factor: float = Field(
        20, gt=1, description="A stall lasts this many times the usual step."
    )
    stall_seconds: float = Field(300, gt=0, description="A stall also lasts this long.")
