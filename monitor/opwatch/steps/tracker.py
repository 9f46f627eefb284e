"""The state of a watched run, and where its steps begin and end.

Intake, Forwards, Backwards and Updates follow what the loop does: fetch, call, backward, step.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from opwatch.batches.batch import Batch, Layout
from opwatch.batches.feed import Feed
from opwatch.batches.labels import Labels
from opwatch.batches.pairing import Pairing
from opwatch.batches.stream import Handed
from opwatch.bus.calls import Calls
from opwatch.bus.dispatch import Bus, Listener
from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import Optimizers
from opwatch.distributed.ranks import Ranks
from opwatch.events.writer import EventLog
from opwatch.gpu.budget import Budget
from opwatch.hosting.host import Host
from opwatch.recovery.rerun import Rerunner
from opwatch.recovery.snapshot import Snapshot, rewind_random
from opwatch.steps.backwards import Backwards
from opwatch.steps.evaluation import Evaluation
from opwatch.steps.forwards import Forwards
from opwatch.steps.intake import Intake
from opwatch.steps.passes import Pass
from opwatch.steps.replays import Replays
from opwatch.steps.step import Step
from opwatch.steps.updates import Updates
from opwatch.taps.taps import Taps

# If the random numbers themselves cause a fault, giving them back would repeat it for ever.
SKIPS_THAT_REWIND_RANDOM = 3


class Tracker:
    def __init__(
        self,
        models: Models,
        optimizers: Optimizers,
        layout: Layout,
        budget: Budget,
        events: EventLog,
        index: int,
        data_group: Any,
    ) -> None:
        self.models, self.optimizers, self.layout = models, optimizers, layout
        self.budget, self.events, self.data_group = budget, events, data_group
        self.log = events.logger(None)
        self.host = Host()
        self.intake, self.replays = Intake(self), Replays(self)
        self.forwards, self.backwards = Forwards(self), Backwards(self)
        self.evaluation = Evaluation(self)
        self.calls = Calls(models, self.forwards)
        self.bus = Bus(self.calls)
        self.taps = Taps(self)
        self.feed, self.labels = Feed(self), Labels(self)
        self.pairing = Pairing(self._warn_of_pairing)
        self.updates = Updates(self)
        self.ranks = Ranks(models, data_group)
        self.snapshot = Snapshot(models, self.host, budget)
        self.rerunner = Rerunner(self)
        self.listeners: list[Listener] = []

        self.attached = False
        self.rewinds = False  # some plugin may skip or rerun a step
        self.records = False  # some plugin wants the step's batches and random state
        self.index = index  # of the step in progress, or else of the next one
        self.step: Step | None = None
        self.handed: Handed | None = None
        self.current_pass = Pass(None)
        self.training = True
        self.is_rerun = self.ran_compiled = False

        self._listening: list[Listener] = []
        self.known_models = self._skips_in_a_row = self.steps_ended = 0
        self.ended_at = 0.0
        self._warned: set[str] = set()

    @property
    def batch(self) -> Batch | None:
        if self.is_rerun:
            return self.current_pass.batch
        return None if self.handed is None else self.handed.batch

    def warn_once(self, event: str, message: str, **fields: Any) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.log.warning(event, message=message, **fields)

    def attach(self) -> None:
        self.attached, self.calls.thread = True, threading.get_ident()

    def detach(self) -> None:
        self.attached = False
        self.calls.thread = 0  # code compiled meanwhile keeps our `__call__`, which now passes all
        self.events.muted.clear()
        self.updates.close()
        self.taps.close()
        self.bus.configure((), module_values=False)

    def go_to(self, index: int) -> None:
        self.index = index
        self.snapshot.taken = False
        if self.step is not None:
            self.step.index = index
        self.plan()

    def catch_up(self, index: int) -> None:
        """A trainer has counted `index` updates, so every earlier step is over."""
        if self.step is not None and self.step.index < index:
            self.step._abandoned |= not self.step._stepped
            self.end()
        if self.index < index:
            self.go_to(index)

    def plan(self) -> None:
        """Switch the bus for the coming step, whose first ops come before it visibly begins."""
        if not self.attached:
            return
        self._listening = self._wanting_ops()
        self.taps.plan(self.index)
        self.bus.configure([*self._listening, *self.taps.listeners], self.taps.need_modules)

    def begin(self) -> Step:
        """The step in progress, begun now if there is none."""
        if self.step is not None and self.step._abandoned:
            self.end()
        if self.step is None:
            self.step = Step(self, self.index, replaying=self.replays.pending is not None)
            with self.bus.paused():
                if self.rewinds and not self.snapshot.taken:
                    self.take_snapshot()
                self.host.hook.on_step_begin(step=self.step)
        return self.step

    def end(self) -> None:
        step = self.step
        if step is None:
            return
        if step._rewinding:
            self.replays.rewind(step)
            return
        undo = step._undo and self.snapshot.taken
        self.events.muted.clear()
        try:
            with self.bus.collector.catching_up(), self.bus.paused():
                if undo:
                    self._undo(step)
                self._skips_in_a_row = self._skips_in_a_row + 1 if undo else 0
                for handed in () if step.passes else step._handed:
                    self.labels.check(handed, trains=False)
                self.taps.after_update()
                self._log(step)
                self.host.hook.on_step_end(step=step)
                if undo:
                    self.snapshot.restore_plugins()
        finally:
            self.feed.learn_from(step._handed)
            self.optimizers.step_ended(step._stepped)
            self.bus.locator.next_step()
            self.snapshot.taken = False
            self.step = self.replays.pending = None
            self.current_pass = Pass(self.current_pass.size)
            self.index += 1
            self.steps_ended += 1
            self.ended_at = time.perf_counter()
            self.plan()

    def finish(self) -> None:
        """The monitor is leaving without an error."""
        self.replays.give_up()
        for stream in self.pairing.streams:
            self.intake.use_unused(stream, keep=0)
        step = self.step
        if step is not None and (step._stepped or step._abandoned or not self.optimizers.any_found):
            self.end()
        self.taps.report_unused()

    def check(self, flag: Tensor | bool, decide: Callable[[bool], None]) -> None:
        flag = self.ranks.any(flag)
        update = self.updates.current
        if not (isinstance(flag, Tensor) and update and update.try_gate(flag, decide)):
            decide(bool(flag))

    def _undo(self, step: Step) -> None:
        self.snapshot.restore_buffers()
        if self._skips_in_a_row < SKIPS_THAT_REWIND_RANDOM:
            rewind_random([call for each in step.passes for call in each.calls])

    def _log(self, step: Step) -> None:
        losses = [value for each in step.passes if (value := each.loss_value()) is not None]
        duration = time.perf_counter() - step._began
        loss = sum(losses) if losses else None
        self.log.info("step", duration_s=duration, loss=loss, skipped=step.skipped)

    def take_snapshot(self) -> None:
        self.snapshot.take()
        self.known_models = self.models.generation

    def _wanting_ops(self) -> list[Listener]:
        return [each for each in self.listeners if each.when is None or each.when(self.index)]

    @contextmanager
    def rerunning(self) -> Iterator[None]:
        newcomers = [each for each in self._wanting_ops() if each not in self._listening]
        locator = self.bus.locator
        updating, locator.updating, self.is_rerun = locator.updating, False, True
        try:
            with self.taps.rerunning(), self.bus.lent(newcomers, module_values=True):
                yield
        finally:
            locator.updating, self.is_rerun = updating, False

    def _warn_of_pairing(self) -> None:
        self.warn_once(
            "uncertain_batch",
            "cannot tell which batch the model works on: the loop passes over batches or draws on "
            "several loaders. Sample ids are withheld while that lasts",
        )
