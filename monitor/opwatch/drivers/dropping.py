"""Guesses what it means when a loop clears gradients that no update has used."""

from __future__ import annotations

import math
from collections import deque

from opwatch.distributed.groups import is_distributed
from opwatch.steps.passes import Pass

_REMEMBERED_UPDATES = 8


class DropGuess:
    """The loop may have skipped its update, or clear the gradients between all its micro-batches.

    It has skipped one if it has shown so, or if such clearing is rare in it.
    """

    def __init__(self) -> None:
        #: Since the last backward, an update has failed, or GradScaler has finished without one.
        self.given_up = False
        self._drops = 0  # without a reason, since the last update
        self._before_updates: deque[int] = deque(maxlen=_REMEMBERED_UPDATES)

    def updated(self) -> None:
        self._before_updates.append(self._drops)
        self._drops = 0

    def ends_step(self, dropped: Pass) -> bool:
        """Ask once for each batch whose gradients were cleared."""
        past = self._before_updates
        is_habit = bool(past) and (
            sum(past) >= len(past) or (len(past) > 1 and past[-1] and past[-2])
        )
        # Ranks have different losses, and must still count their steps alike.
        may_look = not (is_habit or is_distributed())
        if self.given_up or (may_look and not math.isfinite(dropped.loss_value() or 0)):
            return True
        self._drops += 1
        # After a single update, several in a row are more likely to be the start of a habit.
        return not is_habit and (len(past) > 1 or (len(past) == 1 and self._drops == 1))
