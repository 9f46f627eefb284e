"""The events of `nan_check`, besides the core's `nonfinite`."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from opwatch.plugin import WarningEvent


class DeviceAssert(WarningEvent):
    """An assertion has failed in a GPU kernel, after which nothing can be run again."""

    event: Literal["device_assert"]
    samples: list[int | str] = Field(description="Those of the step, as far as the host knows.")
