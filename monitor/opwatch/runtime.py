"""Takes a driver's reports to the step machine, and calls the plugins at each moment of a step."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.batches.batch import Batch, Layout
from opwatch.batches.labels import Labels
from opwatch.batches.stream import Current, FetchedBatch
from opwatch.bus.calls import Arguments, Calls
from opwatch.bus.dispatch import Bus, Listener
from opwatch.bus.moves import RowMoves
from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import Optimizers
from opwatch.distributed.agreement import Agreement
from opwatch.distributed.attendance import Attendance
from opwatch.drivers.driver import Driver
from opwatch.drivers.feed import Feed
from opwatch.drivers.guessing import GuessingDriver
from opwatch.drivers.patches import Patches
from opwatch.errors import OpwatchError, PluginError
from opwatch.events.writer import EventLog
from opwatch.gpu.budget import Budget
from opwatch.hosting.decisions import Decisions
from opwatch.hosting.event_hook import EventHook
from opwatch.hosting.host import Host
from opwatch.hosting.late import LateDecisions
from opwatch.hosting.quorum import Quorum
from opwatch.hosting.relay import Relays
from opwatch.losses.measuring import Measurer
from opwatch.recovery.controls import OptimizerUpdate, UpdateControl
from opwatch.recovery.rerun import Rerunner
from opwatch.recovery.rollback import EARLY_STEPS, Rollback
from opwatch.recovery.trial import ModelCall
from opwatch.steps.machine import Decision, LoopEvent, Machine, Outcome, State
from opwatch.steps.passes import Loss, Pass
from opwatch.steps.recording import RootCall
from opwatch.steps.retention import Retention
from opwatch.steps.step import Step, StepMachine, StepRecord
from opwatch.steps.summary import StepEvents, StepSummary
from opwatch.steps.tape import Tape
from opwatch.taps.taps import Taps
from opwatch.taps.unmatched import Unmatched
from opwatch.tensors.frames import tensors_near
from opwatch.tensors.graph import LossGraph
from opwatch.tensors.tree import tensors_in


class Forward(NamedTuple):
    """An outermost model call in progress."""

    recorded: RootCall | None
    #: For an evaluation, which has a pass of its own, the one to go back to.
    interrupted: Pass | None = None


def _by_row(of_pass: Pass) -> Tensor | None:
    losses = of_pass.sample_losses()
    return None if losses is None else losses.by_row()


class Runtime:
    """A driver's `Core`, and the machine's `Observer`. Those protocols explain its methods."""

    def __init__(
        self,
        models: Models,
        optimizers: Optimizers,
        layout: Layout,
        budget: Budget,
        events: EventLog,
        index: int,
        data_group: Any,
        decides_late: bool,
    ) -> None:
        self.models, self.optimizers, self.layout, self.events = models, optimizers, layout, events
        self.log = events.logger(None)
        self.machine: StepMachine = Machine(index, Pass, self)
        self.current, self.host = Current(), Host()
        self.relays = Relays(self.host)
        events.subscribers.append(EventHook(self.host, events))
        self.bus = Bus(Calls(models))
        self.tape = Tape(self.bus.calls, lambda: self.machine.current)
        self._attendance = Attendance(lambda: events.launch_round)
        self.agreement = Agreement(models, data_group, self._attendance, self.warn_once)
        self.quorum = Quorum(self.host, self.agreement, lambda: events.launch_round)
        self.driver: Driver = GuessingDriver(self)
        self.feed = Feed(self, lambda: self.driver)
        self.labels = Labels(layout, self.log, self.feed.open_streams)
        self._taps = Taps(self.bus, self.current, self.warn_once)
        self.unmatched = Unmatched(models, self.current, events)
        self._rollback = Rollback(models, budget, self.host, self.warn_once)
        self._summary, self._step_events = StepSummary(), StepEvents(self.log.info)
        self._late = LateDecisions(
            self.machine, optimizers, self._rollback, self._log_step, self.warn_once
        )
        self._decisions = Decisions(
            self.machine,
            self.host,
            self._taps,
            self.agreement,
            self.quorum,
            self._rollback,
            self._late if decides_late else None,
            lambda record: self.driver.can_repeat(record),
            self.warn_once,
            self._summary,
            models,
            optimizers,
        )
        self._moves = RowMoves(lambda: bool(self.bus.calls.stack))
        self._measurer = Measurer(self.bus.suspended, self.warn_once)
        self.rerunner = Rerunner(
            self.machine,
            self.current,
            self.bus,
            self._taps,
            self.tape,
            optimizers,
            budget,
            self._rollback,
            self.host,
            self._new_listeners,
            self._measurer,
            self.agreement,
        )
        self._budget = budget
        self._measured = self._summary.measured()  # of the last step, until its event is logged
        #: May swap plugins, after a step and before the next one is planned.
        self.before_planning: Callable[[], object] = bool
        self._listening: list[Listener] = []
        self._warned: set[str] = set()
        # Of the step in progress.
        self._view: Step
        self._retention: Retention

    # Attaching

    @property
    def attached(self) -> bool:
        return bool(self.bus.calls.training_thread)

    @property
    def is_watching(self) -> bool:
        calls = self.bus.calls
        if calls.thread.suspended or self.rerunner.running:
            return False
        return calls.on_training_thread() or (self.attached and _torch.current_node() is not None)

    @property
    def rewinds(self) -> bool:
        return self.host.plan.rewinds

    @property
    def measures_gradients(self) -> bool:
        return self.host.plan.records

    def attach(self, undo: ExitStack) -> Patches:
        patches = Patches(self, lambda: self.driver, self.feed, undo.enter_context(ExitStack()))
        patches.install()
        undo.callback(self.detach)
        undo.callback(self._attendance.sign_out)
        self.bus.calls.training_thread = threading.get_ident()
        self.bus.calls.thread.tape = self.tape
        return patches

    def start(self) -> None:
        self._attendance.sign_in()
        self.host.replan()
        self.host.call("on_start")
        plan = self.host.replan()
        self.unmatched.at_start((*plan.watches, *plan.transforms))
        self.between_steps()

    def finish(self) -> None:
        """The monitor is leaving without an error."""
        machine = self.machine
        if machine.step is not None and machine.step.decision is Decision.REPLAY:
            self.end_step()
        step = machine.step
        if machine.state is State.REWOUND or (step and step.replaying and not step.updated):
            self.replay_missed()
        self.driver.finish()
        self._late.resolve()
        self._step_events.flush()
        plan = self.host.replan()
        self.unmatched.at_end((*plan.watches, *plan.transforms), bool(machine.steps_ended))

    def fail(self, error: BaseException) -> None:
        """The monitor is leaving because of `error`, which other ranks may know nothing of."""
        with suppress(Exception):  # it may have taken the GPU with it, and must not be replaced
            self.catch_up()
        is_loops = isinstance(error, Exception) and not isinstance(error, OpwatchError)
        if is_loops and self.host.plan.hooks["on_exception"]:
            try:
                self.host.call("on_exception", error, tensors_near(error))
            except PluginError as failure:
                error.add_note(f"opwatch: {failure}")

    def catch_up(self) -> None:
        """Finish a step that the device has decided, as far as this rank can do that alone."""
        alone = self.bus.calls.on_training_thread() and not self.agreement.is_tied
        self._late.resolve(if_withheld=alone and not self.machine.busy)
        self._step_events.flush()

    def write_out(self) -> None:
        """Have everything about the finished steps reach its file."""
        if self.attached:
            self.catch_up()
            with self.events.unmuted():  # a rewound step must not silence earlier ones
                self.host.call("on_checkpoint")

    def detach(self) -> None:
        self.bus.calls.training_thread = 0
        self.events.muted.clear()
        self._decisions.forget()
        self._taps.close()
        self._measurer.switch(False)
        self._moves.end()
        self.tape.stop()
        self.bus.configure((), module_values=False)

    def warn_once(self, event: str, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.log.warning(event, message=message)

    # Batches

    def wrap_batches(
        self, batches: Iterator[Batch], training: bool | None
    ) -> list[Iterator[Batch]]:
        self._attendance.sign_in()  # now, since the first batch may be long in coming
        return self.host.wrap_batches(batches, training)

    def hand_over(self, batch: Batch) -> None:
        self.host.call("on_hand_over", batch)
        if self.bus.calls.on_training_thread() and not self.machine.busy:
            self.tape.batch_came(batch)

    def expect_hidden_forward(self) -> None:
        if self.rewinds and self.machine.state is State.IDLE and not self.machine.steps_ended:
            self._rollback.take()

    def batch_came(self, fetched: FetchedBatch | None, training: bool) -> None:
        self.current.batch = None if fetched is None else fetched.batch
        self.current.training = training
        if fetched is None:
            return
        is_new, step = fetched.is_new(training), self.machine.open_step
        if training and (is_new or step is None or not step.batches):
            repeated = is_new and fetched.is_repeat and self.machine.state is State.REWOUND
            self.machine.send(
                LoopEvent.BATCH_REPEATED if repeated else LoopEvent.BATCH_CAME, fetched
            )
            if is_new:
                self._summary.add_batch(fetched)
        if is_new:
            fetched.shown_as_training = training
            self.labels.register(fetched)
            if training and (fetched.stream is None or fetched.stream.training):
                self.labels.check(fetched, trains=True)
            self.host.call("on_batch", fetched.batch)
            self._taps.on_batch(fetched.batch)

    def batch_left(self) -> None:
        self.machine.send(LoopEvent.BATCH_LEFT)

    # Passes

    def forward_began(self, module: nn.Module, arguments: Arguments, training: bool) -> Forward:
        machine = self.machine
        if not training:
            self._before_forward(module, arguments)
            self._taps.evaluation_call()
            own = Pass(None)
            own.work_on(self.current.batch, arguments, self._moves, module)
            call = None
            if self.tape.enabled:
                call = self.tape.model_call(module, arguments, own, machine.current)
            return Forward(call, interrupted=machine.swap_pass(own))
        if machine.state is State.UPDATED:
            self._rollback.mark_update()
        machine.send(LoopEvent.FORWARD_BEGAN)
        self._before_forward(module, arguments)
        calls_before = len(self._record.passes) + machine.current.call_count
        is_early = machine.steps_ended < EARLY_STEPS and calls_before < 4
        self._rollback.before_forward(is_early)
        machine.current.work_on(self.current.batch, arguments, self._moves, module)
        self._retention.trim(machine.current)
        records = self.host.plan.records
        if records and _torch.builds_graph():
            self._moves.begin(machine.current.size)
        return Forward(
            self.tape.model_call(module, arguments, None, machine.current) if records else None
        )

    def _before_forward(self, module: nn.Module, arguments: Arguments) -> None:
        for guard, function in self.host.having("before_forward"):
            call = ModelCall(module, arguments, guard.key, self.bus, self._taps, self._budget)
            guard.call("before_forward", function, call)

    def forward_ended(self, token: Forward, output: Any, is_result: bool) -> None:
        try:
            if (is_result or token.interrupted) and self.host.plan.hooks["on_evaluation"]:
                self.host.call("on_evaluation", [tensor for _, tensor in tensors_in(output)])
        finally:
            self._leave_forward(token, output, failed=False)

    def forward_failed(self, token: Forward, error: BaseException) -> None:
        self._leave_forward(token, None, failed=True)

    def _leave_forward(self, token: Forward, output: Any, failed: bool) -> None:
        if token.interrupted is not None:
            self.machine.swap_pass(token.interrupted)
        elif not failed:
            self._rollback.after_forward()
        self.tape.model_returned(token.recorded, output, failed)

    @contextmanager
    def recording_whole(
        self, module: nn.Module, arguments: Arguments, again: Callable[..., Any]
    ) -> Iterator[list[Any]]:
        """Around code that makes a pass's model calls. A rerun calls `again` in its place.

        Put the loss into the list.
        """
        with self.bus.suspended():
            self.machine.current.work_on(self.current.batch, arguments, self._moves)
            call = self.tape.model_call(module, arguments, None, self.machine.current, again)
        loss: list[Any] = []
        try:
            yield loss
        finally:
            with self.bus.suspended():
                self.tape.model_returned(call, loss[0] if loss else None, failed=not loss)

    def backward_began(self, loss: Loss) -> None:
        self.current.training = True
        self._moves.end()
        self.machine.send(LoopEvent.BACKWARD_BEGAN)
        current = self.machine.current
        if not current.call_count:
            current.work_on(self.current.batch, None, self._moves)
            self._retention.trim(current)
        if self.host.plan.records:
            self.tape.backward(loss.arguments, loss.roots)
        current.take_loss(loss)
        current.measure(self._measurer, loss.roots)
        if current.loss is not None:
            self._taps.on_loss(current.unscaled_loss)
        if self.host.plan.hooks["before_backward"]:
            self.host.call("before_backward", LossGraph(loss.roots))

    def backward_ended(self) -> None:
        self._taps.on_loss(partial(_by_row, self.machine.current), "samples")
        self.machine.send(LoopEvent.BACKWARD_ENDED)
        self.tape.after_backward(self._record.passes[-1])

    def backward_failed(self) -> None:
        if self.machine.state is State.BACKWARD:
            self.machine.send(LoopEvent.BACKWARD_FAILED)

    def zero_grad_called(self, owner: Optimizer | nn.Module) -> None:
        self.host.call("before_zero_grad", owner)

    def gradients_cleared(self) -> None:
        self.machine.send(LoopEvent.GRADIENTS_CLEARED)

    # Updates

    @property
    def _record(self) -> StepRecord:
        assert self.machine.step is not None
        return self.machine.step

    @property
    def _is_updating(self) -> bool:
        return self.machine.state in (State.UPDATING, State.UPDATING_IN_BACKWARD)

    def update_began(self, control: UpdateControl) -> bool:
        self.current.training = True
        self.tape.close()
        self.machine.send(LoopEvent.UPDATE_BEGAN, control.optimizer)
        self.events.muted.clear()  # a step that runs again has now got as far as the first time
        return self._decisions.ask(self._view, self._record, control)

    def update_queued(self) -> bool:
        return self._is_updating and self._decisions.settle(self._record)

    def update_ended(self) -> None:
        optimizer, outcome = self._record.updating, self._decisions.finish(self._record)
        self.machine.send(LoopEvent.UPDATE_ENDED, outcome)
        if outcome in (Outcome.SKIPPED, Outcome.REPLAYED):  # one that steps later must not use them
            for later in self.optimizers.outstanding(self._record.updated):
                OptimizerUpdate(later).withhold()
        if outcome is Outcome.SKIPPED:  # now, since the step may stay open for another optimizer
            self._rollback.restore_model()
        if optimizer is not None and outcome in (Outcome.APPLIED, Outcome.PENDING):
            self.host.call("after_update", self.optimizers.shown(optimizer))
        if not self.machine.busy:
            self.tape.begin_pass()

    def update_deferred(self) -> None:
        if self._is_updating:
            self._decisions.defer(self._record)
            self.machine.send(LoopEvent.UPDATE_DEFERRED)

    def update_failed(self) -> None:
        self._decisions.forget()
        if self._is_updating:
            self.machine.send(LoopEvent.UPDATE_FAILED)

    # Steps

    def end_step(self, how: LoopEvent = LoopEvent.STEP_ENDED) -> None:
        if (record := self.machine.step) is not None:
            self.machine.send(LoopEvent.STEP_REWOUND if record.decision is Decision.REPLAY else how)

    def go_to(self, index: int) -> None:
        self.catch_up()
        self.machine.renumber(index)
        self._rollback.forget()
        self.between_steps()

    def step_began(self, record: StepRecord, split: bool) -> None:
        plan = self.host.plan
        self._view = Step(record, self.machine, self._decisions, self.rerunner)
        self._retention = Retention(record, plan.kept_bytes, plan.releases_batches)
        self._summary.begin()
        self._attendance.sign_in()
        self.quorum.announce_failures()
        if plan.rewinds and not self._rollback.taken:
            self._rollback.take(split)
        self.host.call("on_step_begin", self._view)

    def step_over(self, record: StepRecord, split: bool) -> None:
        self.tape.step_over(split)
        self._moves.end()
        if record.outcome is Outcome.REPLAYED:
            self._rollback.restore_model()
            self._rollback.restore_plugins()
            self.feed.repeat(record.batches)
            self.events.muted.update(self.host.instances)
            return
        self.events.muted.clear()
        try:
            with self.bus.collector.catching_up():
                self._conclude(record, split)
        finally:
            self.feed.step_over(record.batches)
            self.driver.step_over(record)
            self.bus.locator.next_step()
            self._measurer.step_over()
            self._rollback.forget()
            self._summary.end()
            del self._view, self._retention  # they would keep a discarded model alive

    def _conclude(self, record: StepRecord, split: bool) -> None:
        view, skipped = self._view, record.outcome is Outcome.SKIPPED
        if not view.decided_late:
            self._late.resolve()  # the one before
        if skipped and not split:
            calls = [call for each in record.passes for call in each.recording.calls]
            self._rollback.restore_model()
            self._rollback.restore_random(calls, self.machine.skips_in_a_row)
        elif record.decision is Decision.SKIP and not skipped:
            self._decisions.warn_of_late_skip()
        for fetched in () if record.passes else record.batches:
            self.labels.check(fetched, trains=False)
        self._taps.after_update()
        self.unmatched.after_step(self._taps.due(), worked=bool(record.updated or view.forwards))
        self._measured = self._summary.measured()
        if not view.decided_late:
            self._log_step(view)
        self.host.call("on_step_end", view)
        self.host.close_disabled()
        if skipped:
            self._rollback.restore_plugins()

    def _log_step(self, step: Step) -> None:
        self._step_events.put(step, self._measured)

    def between_steps(self) -> None:
        """Switch the bus for the coming step, whose first ops come before it visibly begins."""
        if not self.attached:
            return
        machine = self.machine
        if machine.steps_ended and machine.step is None and machine.state is not State.REWOUND:
            self.before_planning()
        plan, index = self.host.replan(), self.machine.index
        self.tape.next_step(plan.rewinds and plan.kept_bytes > 0, self.machine.steps_ended)
        self._listening = plan.wanting_ops(index)
        self._measurer.switch(plan.sample_losses)
        self._taps.plan(index, plan.watches, plan.transforms)
        listeners = [*self._listening, *self._taps.listeners]
        self.bus.configure(listeners, self._taps.need_eager, self._taps.need_probes)

    def replay_missed(self) -> None:
        self.feed.cancel_repeats()
        self.events.muted.clear()
        self._decisions.give_up_replay()

    def _new_listeners(self) -> list[Listener]:
        before = {each.on_op for each in self._listening}
        return [e for e in self.host.plan.wanting_ops(self.machine.index) if e.on_op not in before]
