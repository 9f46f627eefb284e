"""What the dump had to leave out. Once training is under way, that is a warning."""

from __future__ import annotations

import torch

from opwatch import ConfigError, OpwatchError
from opwatch.plugin import Context


class Gaps:
    def __init__(self, context: Context) -> None:
        #: A step has ended, so the run is worth more than its dump.
        self.under_way = False
        self.count = 0
        self._context = context
        self._warned: set[tuple[str, bool]] = set()
        self._messages: list[tuple[str, str]] = []

    def raise_if_early(self, problem: str, error: Exception) -> None:
        """Raise before the first step has ended, unless the loop could recover from `error`."""
        if self.under_way or isinstance(error, MemoryError | torch.OutOfMemoryError):
            return
        if isinstance(error, OpwatchError):
            raise ConfigError(f"{self._context.name}: {problem}") from None
        raise error

    def add(self, name: str, problem: str, for_good: bool = False) -> None:
        self.count += not for_good  # The value that showed it was counted when it came.
        if (name, for_good) not in self._warned:
            self._warned.add((name, for_good))
            when = "for the rest of the run" if for_good else "wherever this happens"
            self._messages.append((name, f"{problem}. It is left out {when}"))

    def warn(self) -> None:
        """Called apart from `add`, because the log is muted while a step is rewound."""
        messages, self._messages = self._messages, []
        for name, message in messages:
            self._context.log.warning("dump_left_out", name=name, message=message)
