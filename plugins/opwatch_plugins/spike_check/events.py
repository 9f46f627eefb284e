"""The events of `spike_check`, for the manual and the tests. Not public, nor used to log."""

from typing import Literal

from pydantic import BaseModel

from opwatch.plugin import WarningEvent


class SampleLossesHidden(BaseModel):
    """The loss does not show [each sample's](spike_check.md#each-samples-loss). Once a run."""

    event: Literal["sample_losses_hidden"]
    level: Literal["info"]
    message: str


class SamplesStopped(WarningEvent):
    """No more samples' losses are stored, for `samples_mb` or a full disk. The checks go on."""

    event: Literal["samples_stopped"]


class LayersUnread(WarningEvent):
    """Attention logits or a router's choices cannot be read. The other checks go on."""

    event: Literal["layers_unread"]
