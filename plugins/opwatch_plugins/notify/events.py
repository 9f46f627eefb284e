"""The events of `notify`, for the manual and the tests."""

from typing import Literal

from opwatch.plugin import WarningEvent


class NotifyFailed(WarningEvent):
    """A message could not be posted. It is logged once, and never has the address."""

    event: Literal["notify_failed"]
