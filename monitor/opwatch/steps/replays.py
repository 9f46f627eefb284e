"""Has the loop run a step again, by handing its batches over once more."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from opwatch.batches.stream import Handed, Stream
from opwatch.steps.passes import Pass
from opwatch.steps.step import Step

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker


class Replays:
    def __init__(self, tracker: Tracker) -> None:
        #: The stream that repeats the batches, and what to call if the loop does not come back.
        self.pending: tuple[Stream, Callable[[], None] | None] | None = None
        self.reuses_batches = False  # the loop takes several steps on one batch
        self._tracker = tracker

    def possible(self, step: Step) -> bool:
        streams = {handed.stream for handed in step._handed}
        return (
            len(streams) == 1
            and not any(stream.closed or stream.waiting or stream.uncertain for stream in streams)
            and all(handed.can_repeat for handed in step._handed)
            and all(each.batch is not None for each in step.passes)
            and step._regular
            and not self.reuses_batches
            and not (len(step._handed) > 1 and _accelerate_is_at_end())
            and self._tracker.snapshot.taken
            and not (step.replaying or step._applied or step._updates_in_backward)
        )

    def rewind(self, step: Step) -> None:
        tracker = self._tracker
        stream = step._handed[0].stream
        with tracker.bus.paused():
            tracker.snapshot.restore_buffers()
            tracker.snapshot.restore_plugins()
        stream.again.extend(step._handed)
        self.pending = stream, step._otherwise
        tracker.events.muted.update(tracker.host.plugins)
        tracker.step = None
        tracker.current_pass = Pass(tracker.current_pass.size)
        tracker.plan()

    def give_up(self) -> None:
        """The loop went on, or left, without finishing the step that it was to run again."""
        tracker = self._tracker
        if tracker.step is not None and tracker.step._rewinding:
            tracker.end()
        if self.pending is not None and not (tracker.step and tracker.step._stepped):
            (stream, otherwise), self.pending = self.pending, None
            stream.again.clear()
            tracker.events.muted.clear()
            if otherwise is not None:
                with tracker.bus.paused():
                    otherwise()

    def is_repeat(self, handed: Handed | None) -> bool:
        return handed is not None and self.pending is not None and handed.stream is self.pending[0]


def _accelerate_is_at_end() -> bool:
    """Once its loader has run out, Accelerate updates after every batch that it is handed."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.GradientState().end_of_dataloader)
