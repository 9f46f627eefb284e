"""The events of `loggers`, for the manual and the tests."""

from typing import Literal

from opwatch.plugin import WarningEvent


class LoggerFailed(WarningEvent):
    """A logger has refused some values or fallen behind, or there was none. Once for each."""

    event: Literal["logger_failed"]
