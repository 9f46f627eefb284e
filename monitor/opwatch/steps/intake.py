"""Makes batches current, and ends the steps that a new batch shows to be over."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opwatch.batches.pairing import MAX_WAITING
from opwatch.batches.stream import Handed, Stream
from opwatch.steps.passes import Pass

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker


class Intake:
    def __init__(self, tracker: Tracker) -> None:
        self.calls_hidden = False  # the last batch was learned from with no model call seen
        self._tracker = tracker

    def batch_wanted(self, stream: Stream) -> None:
        tracker = self._tracker
        tracker.updates.forget_failed()
        step = tracker.step
        if step is None or stream.training is False:
            return
        ours = bool(step._handed) and step._handed[-1].stream is stream
        if ours and (step._rewinding or not (tracker.optimizers.found() or stream.waiting)):
            tracker.end()

    def batch_handed(self, stream: Stream) -> None:
        """`stream` has handed a batch over, or has run out."""
        tracker = self._tracker
        if stream.exhausted:
            if not stream.waiting and stream.learned and tracker.step and tracker.step._stepped:
                tracker.end()
        elif self.calls_hidden or not (tracker.models.in_use or tracker.models.all()):
            self.use(tracker.pairing.take_unused(stream), evaluation=stream.training is False)
        else:
            self.use_unused(stream, keep=MAX_WAITING if stream.used else MAX_WAITING // 8)
            if tracker.rewinds and tracker.step is None and not tracker.steps_ended:
                with tracker.bus.paused():  # the first forward may run unseen, inside compiled code
                    tracker.take_snapshot()

    def use_unused(self, stream: Stream, keep: int) -> None:
        """Batches that no model is called for still become current, in their order."""
        tracker = self._tracker
        while len(stream.waiting) > keep:
            if stream.used:
                stream.waiting.popleft()
            else:
                evaluation = stream.training is False or bool(tracker.optimizers.found())
                self.use(tracker.pairing.take_unused(stream), evaluation)

    def use(self, handed: Handed | None, evaluation: bool) -> None:
        """Make `handed` the current batch."""
        tracker, kind = self._tracker, "evaluation" if evaluation else "training"
        # A batch that was taken for an evaluation's is announced again if it turns out to train.
        is_new = handed is not None and handed.announced_as not in ("training", kind)
        tracker.training = not evaluation
        if not evaluation:
            if is_new:
                self._leave_batch()
            if (
                tracker.replays.pending
                and tracker.step is None
                and not (is_new and tracker.replays.is_repeat(handed))
            ):
                tracker.replays.give_up()
        tracker.handed = handed
        step = None if evaluation else tracker.begin()
        if handed is None:
            return
        if step is not None and (is_new or not step._handed):
            if not step._handed and handed.asked_at > tracker.ended_at:
                step._began = handed.asked_at
            step._regular &= is_new
            step._handed.append(handed)
        if is_new:
            handed.announced_as = kind
            with tracker.bus.paused():
                tracker.labels.meet(handed)
                if handed.stream.training and not evaluation:
                    tracker.labels.check(handed, trains=True)
                tracker.host.hook.on_batch(batch=handed.batch)
                tracker.taps.on_batch(handed.batch)

    def _leave_batch(self) -> None:
        """The next training batch is coming: close what the last one left open."""
        tracker = self._tracker
        step = tracker.step
        if step is None:
            return
        tracker.backwards.notice_cleared_gradients(step)
        if step._stepped or not tracker.optimizers.found():
            tracker.end()
        elif step.passes and all(each.dropped for each in step.passes):
            step._abandoned = True
        elif step._handed and not step._handed[-1].learned:
            # It was an evaluation with gradients on, or the loop gave up on it.
            step._regular &= not step._handed.pop().stream.learned
            tracker.current_pass._release_graph()
            step._without_backward.append(tracker.current_pass)
            tracker.current_pass = Pass(tracker.current_pass.size)
