"""What plugins are shown of a step, and what they may ask of it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from opwatch.errors import OpwatchError
from opwatch.hosting.guard import running

if TYPE_CHECKING:
    from opwatch.batches.batch import Batch
    from opwatch.batches.stream import Handed
    from opwatch.recovery.rerun import Rerun
    from opwatch.steps.passes import Pass
    from opwatch.steps.tracker import Tracker

_KEPT_WITHOUT_BACKWARD = 8


class Step:
    """One attempted update, applied or skipped. It can hold several batches."""

    def __init__(self, tracker: Tracker, index: int, replaying: bool) -> None:
        self.index = index
        #: The loop is running this step for the second time.
        self.replaying = replaying
        #: The passes that have had their backward.
        self.passes: list[Pass] = []
        #: In `before_update`, the optimizer that is about to step.
        self.optimizer: Optimizer | None = None
        #: GradScaler's scale, if one is in use.
        self.loss_scale: Tensor | None = None

        self._tracker = tracker
        self._began = time.perf_counter()
        self._handed: list[Handed] = []
        self._without_backward: deque[Pass] = deque(maxlen=_KEPT_WITHOUT_BACKWARD)
        self._with_gradient: Tensor | None = None  # a parameter, as of the last backward
        self._stepped: list[Optimizer] = []
        self._zeroed: set[int] = set()  # the ids of the optimizers zeroed since the last backward
        self._overflows: list[Callable[[], bool]] = []
        self._applied = False  # some optimizer has changed the weights
        self._updates_in_backward = False
        self._regular = True  # every batch since the step began is in `_handed`
        self._undo = self._rewinding = self._abandoned = False
        self._otherwise: Callable[[], None] | None = None

    @property
    def batches(self) -> list[Batch]:
        return [handed.batch for handed in self._handed]

    @property
    def forwards(self) -> list[Pass]:
        """`passes` and, in their order among them, the latest that have had no backward."""
        current = self._tracker.current_pass
        in_progress = [current] if current.call_count else []
        found = {
            each.number: each for each in (*self.passes, *self._without_backward, *in_progress)
        }
        return [found[number] for number in sorted(found)]

    @property
    def losses(self) -> list[Tensor]:
        """What was given to each `backward()`, as scalars without GradScaler's scale."""
        return [each.unscaled_loss() for each in self.passes if each.loss is not None]

    @property
    def overflowed(self) -> bool:
        """Whether GradScaler refuses the update in hand. May wait for the GPU."""
        return bool(self._overflows) and self._overflows[-1]()

    @property
    def skipped(self) -> bool:
        """Whether a plugin, GradScaler or the loop itself kept an update from being applied."""
        return self._undo or self._abandoned or any(flag() for flag in self._overflows)

    @property
    def updates_in_backward(self) -> bool:
        """Whether optimizers step from gradient hooks, so that no update can be withheld."""
        return self._updates_in_backward

    @property
    def partly_applied(self) -> bool:
        """Whether an optimizer has changed the weights in this step."""
        return self._applied

    def skip(self) -> None:
        """Withhold the update, and put buffers and plugin state back. For `before_update`."""
        _needs_every_rank("skip")
        if self._updates_in_backward:
            raise OpwatchError("cannot skip a step whose optimizer updates during backward")
        self._undo = True

    def check(self, flag: Tensor | bool, decide: Callable[[bool], None]) -> None:
        """Call `decide` with whether `flag` is set on any rank. Every rank must call this.

        A tensor is a float32 scalar, 0 or 1. While it is set, no update is applied before `decide`
        has had the chance to skip or raise. With a fused optimizer that needs no wait up front:
        the flag itself holds the update back, and `decide` is called just after.
        """
        _needs_every_rank("check")
        self._tracker.check(flag, _guarded("check", decide))

    def share(self, text: str) -> list[str]:
        """Every rank's `text`, in rank order. Every rank must call this."""
        _needs_every_rank("share")
        return self._tracker.ranks.share(text)

    @property
    def can_replay(self) -> bool:
        return self._tracker.replays.possible(self)

    def replay(self, otherwise: Callable[[], None] | None = None) -> bool:
        """Withhold the update, rewind, and have `batches()` hand the step's batches over again.

        Returns False if that cannot be done. `otherwise` is called if the loop does not come back.
        """
        _needs_every_rank("replay")
        if self.can_replay:
            self._rewinding = True
            self._otherwise = None if otherwise is None else _guarded("replay", otherwise)
        return self._rewinding

    @property
    def why_no_rerun(self) -> str | None:
        return self._tracker.rerunner.why_not(self)

    @property
    def why_inexact(self) -> list[str]:
        """Why running the step again may not give the same numbers."""
        return self._tracker.rerunner.inexact(self)

    def rerun(self, zero_gradient: bool = False) -> AbstractContextManager[Rerun]:
        """Run the model's recorded calls again, eagerly and unseen by the loop.

        Plugins that want ops now, and did not when the step began, get them. Gradients and buffers
        are the rerun's inside the `with` block, and the loop's own again after it. With
        `zero_gradient`, backward starts from zero, as it would under the smallest loss scale.
        """
        return self._tracker.rerunner.run(self, zero_gradient)


def _needs_every_rank(method: str) -> None:
    if (guard := running.get()) is not None:
        guard.needs_every_rank(f"calls step.{method}()")


def _guarded(method: str, callback: Callable[..., None]) -> Callable[..., None]:
    """The callback may run after the hook that gave it has returned."""
    guard = running.get()
    return callback if guard is None else guard.wrap(f"the callback of step.{method}()", callback)
