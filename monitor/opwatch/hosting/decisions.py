"""Asks the plugins about each update, and makes one decision of their answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import Optimizers
from opwatch.distributed.agreement import Agreement
from opwatch.errors import OpwatchError
from opwatch.hosting.guard import running
from opwatch.hosting.host import Host
from opwatch.hosting.late import LateDecisions
from opwatch.hosting.quorum import Quorum
from opwatch.recovery.controls import UpdateControl
from opwatch.recovery.rollback import Rollback
from opwatch.scan.norms import GradientNorms
from opwatch.scan.overwrite import overwrite_if
from opwatch.scan.table import TablePlan, TensorTable
from opwatch.steps.checks import Checks, Decide, Flag, is_on_gpu
from opwatch.steps.clips import TotalNorm, total_norm
from opwatch.steps.machine import WITHHELD_AS, Decision, LoopEvent, Outcome, State
from opwatch.steps.step import Step, StepMachine, StepRecord
from opwatch.steps.summary import StepSummary
from opwatch.taps.taps import Taps


class Decisions:
    """For each update: `ask`, then `settle` if it has been queued, and always `finish`."""

    def __init__(
        self,
        machine: StepMachine,
        host: Host,
        taps: Taps,
        agreement: Agreement,
        quorum: Quorum,
        rollback: Rollback,
        late: LateDecisions | None,
        can_repeat: Callable[[StepRecord], bool],
        warn: Callable[..., None],
        summary: StepSummary,
        models: Models,
        optimizers: Optimizers,
    ) -> None:
        self._machine, self._host, self._taps = machine, host, taps
        self._agreement, self._quorum, self._rollback = agreement, quorum, rollback
        self._can_repeat, self._warn = can_repeat, warn
        self._late, self._summary = late, summary
        self._models, self._optimizers, self._shards = models, optimizers, models.shards
        self._total: list[TotalNorm | None] = []  # of the update in hand, once it is worked out
        self._control: UpdateControl | None = None
        self._norms: GradientNorms | None = None
        self._gradient_table = TensorTable()
        self._listed: tuple[list[Tensor], TablePlan] | None = None
        self._is_left_to_device = False
        self._overflowed = False  # the step's last finished update
        self._collecting: Checks | None = None
        self._gated: Checks | None = None
        self._otherwise: Callable[[], None] | None = None  # of the step that is to run again
        self._applied = False  # the update in hand, although plugins have yet to hear of it

    # The runtime's side

    def ask(self, step: Step, record: StepRecord, control: UpdateControl) -> bool:
        """Whether the update is to be run. A flag on its GPU may still hold it back."""
        with self._abandoning():
            if self._late is not None:
                self._late.resolve()
            self._control, self._norms, self._listed, self._total = control, None, None, []
            self._agreement.concern(control.parameters)
            if record.decision is Decision.APPLY and (checks := self._collect(step, control)):
                checks.join()
                if not self._leave_to_device(step, record, control, checks):
                    checks.decide(checks.wait())
        if self._gated is None:  # The engine may free its gradients as it goes.
            self._listed = None
            self._shards.hide_gradients()
        return record.decision is Decision.APPLY

    def settle(self, record: StepRecord) -> bool:
        """Whether a flag held the update back, and it is to be applied after all."""
        checks, self._gated = self._gated, None
        if checks is None or self._control is None:
            return False
        self._control.open_gate()
        raised = checks.wait()
        self._applied = not any(raised)
        try:
            with self._abandoning():
                checks.decide(raised)
        finally:
            self._applied = False
        return any(raised) and record.decision is Decision.APPLY

    def finish(self, record: StepRecord) -> Outcome:
        """Withhold the update if that is the decision, and say what became of it."""
        control = self._control
        assert control is not None
        self._overflowed, is_left_to_device = control.overflowed(), self._is_left_to_device
        self.forget()
        if is_left_to_device:
            return Outcome.PENDING
        if record.decision is Decision.APPLY:
            return Outcome.OVERFLOWED if self._overflowed else Outcome.APPLIED
        control.undo()
        control.withhold()
        return WITHHELD_AS[record.decision]

    def defer(self, record: StepRecord) -> None:
        """The update is left to the loop's own code, or to another call of its closure."""
        control = self._control
        self.forget()
        if control is not None and record.decision is not Decision.APPLY:
            control.withhold()

    def give_up_replay(self) -> None:
        otherwise, self._otherwise = self._otherwise, None
        if otherwise is not None:
            otherwise()

    def forget(self) -> None:
        """The update in hand is over, or has failed."""
        if self._control is not None:
            self._control.open_gate()
        self._control = self._gated = self._norms = self._listed = None
        self._is_left_to_device = False
        self._shards.hide_gradients()

    def _collect(self, step: Step, control: UpdateControl) -> Checks:
        checks = self._collecting = Checks(self._agreement)
        try:
            if self._host.plan.hooks["before_update"] or self._taps.watch_gradients:
                self._shards.show_gradients()
            self._taps.before_update(self._weights, control.gradient_scale)
            self._host.call("before_update", step)
            # Its copy to the host starts before the flags', so waiting for those covers it.
            self._summary.add_update(control.optimizer, self._total_norm())
        finally:
            self._collecting = None
        checks.seats = self._quorum.seats()
        return checks

    def _leave_to_device(
        self, step: Step, record: StepRecord, control: UpdateControl, checks: Checks
    ) -> bool:
        """Have the flags gate the update, so that they can be read after it, or a step later."""
        # In a step's second run, a plugin may raise although no flag is.
        if record.replaying or record.updates_in_backward or record.decision is not Decision.APPLY:
            return False
        late = self._late
        restore = None if late is None else late.restorer(record, control, checks)
        if restore is None and control.device.type == "cpu":
            return False  # there is no wait to save
        if (flag := checks.any_on(control.device)) is None or not control.gate(flag):
            return False
        if late is None or restore is None:
            self._gated = checks
        else:
            restore(flag)
            overwrite_if(flag, self._gradients()[1])
            late.put(step, record, checks)
            self._is_left_to_device = True
        return True

    @contextmanager
    def _abandoning(self) -> Iterator[None]:
        """If the loop catches a plugin's error and goes on, the step counts as skipped."""
        try:
            yield
        except BaseException:
            if self._control is not None:
                self._control.undo()
            self.forget()
            self._machine.send(LoopEvent.PLUGIN_RAISED)
            raise

    # The plugins' side

    def skip(self, record: StepRecord) -> None:
        _intervene()
        self._quorum.meet(running.get())
        if self._agreement.obstacle:
            raise OpwatchError(f"cannot skip a step on all ranks: {self._agreement.obstacle}")
        if record.updates_in_backward and not record.over:
            raise OpwatchError("cannot skip a step whose optimizer updates during backward")
        too_late = (
            self._applied or self.is_captured() or (self._late and self._late.is_pending(record))
        )
        if too_late or not self._machine.request(record, Decision.SKIP):
            if record.outcome is not Outcome.SKIPPED:
                self.warn_of_late_skip()
        elif not self._host.plan.rewinds:
            self._warn(
                "state_not_restored",
                f"{_asker()} skips a step, but buffers and plugin state cannot be put back: that "
                "takes a plugin with before_update that has not called want_rewinds(False)",
            )

    def warn_of_late_skip(self) -> None:
        self._warn(
            "request_ignored",
            f"{_asker()} called step.skip() when the update had been applied, so it stays. "
            "Call it in before_update at the latest",
        )

    def check(self, flag: Flag, decide: Decide, withholds: bool) -> None:
        if withholds:
            _intervene()
        guard, decide = running.get(), _guarded("check", decide)
        can_wait = is_on_gpu(flag) or self._agreement.is_tied or (withholds and self._late)
        if self._collecting is not None and can_wait:
            self._quorum.seat(guard)
            self._collecting.add(flag, decide, withholds, guard)
        else:
            self._quorum.meet(guard)
            decide(bool(self._agreement.any([flag])[0]))

    def gradient_norms(self) -> GradientNorms:
        if self._norms is None:
            with torch.no_grad():
                self._norms = GradientNorms(*self._gradients())
        return self._norms

    def total_norm(self) -> TotalNorm | None:
        self.gradient_norms()
        return self._total_norm()

    def _total_norm(self) -> TotalNorm | None:
        """It makes no pass over the gradients that no plugin has asked for."""
        control, record = self._control, self._machine.step
        assert control is not None and record is not None
        if not self._total and control.whole_norm is not None:
            self._total.append(TotalNorm(control.whole_norm.reshape(()), is_whole=True))
        elif not self._total:
            clips = [each.clips for each in record.passes if not each.dropped]
            is_late = control.captured or self._models.clips_unseen
            self._total.append(
                total_norm(clips, self._weights, self._norms, control.gradient_scale, is_late)
            )
        return self._total[0]

    def _gradients(self) -> tuple[list[Tensor], TablePlan]:
        """The parameters of the update in hand that have one, and their table."""
        if self._control is None:
            raise OpwatchError("step.gradient_norms() works only in before_update")
        if self._listed is None:
            weights = self._weights()
            gradients = [p.grad for p in weights]
            present = [at for at, each in enumerate(gradients) if each is not None]
            plan = self._gradient_table.plan([gradients[at] for at in present])  # type: ignore[misc]
            self._listed = [weights[at] for at in present], plan
        return self._listed

    def _weights(self) -> list[Tensor]:
        """Those of the update in hand, as plugins see them."""
        assert self._control is not None
        return self._shards.shown(self._control.parameters())

    def shown(self, optimizer: Optimizer) -> Optimizer:
        return self._optimizers.shown(optimizer)

    def is_captured(self) -> bool:
        return self._control is not None and self._control.captured

    def was_withheld(self, record: StepRecord) -> bool:
        """For a pending step. Once plugins are deciding on it, only a withheld one still is."""
        return self._late is None or not self._late.is_pending(record) or self._late.was_withheld()

    def share(self, text: str) -> list[str]:
        self._quorum.meet(running.get())
        return self._agreement.share(text)

    def overflowed(self, record: StepRecord) -> bool:
        if self._control is not None and record is self._machine.step:
            return self._control.overflowed()
        is_latest = record is self._machine.step and bool(record.updated)
        return self._overflowed if is_latest else record.outcome is Outcome.OVERFLOWED

    def can_replay(self, record: StepRecord) -> bool:
        changed = record.weights_changed or record.updates_in_backward or self._applied
        is_open = not record.over and self._machine.state is not State.ABANDONED
        can_rewind = is_open and self._rollback.taken and not (changed or record.replaying)
        return can_rewind and not self._agreement.obstacle and self._can_repeat(record)

    def replay(self, record: StepRecord, otherwise: Callable[[], None] | None) -> bool:
        _intervene()
        self._quorum.meet(running.get())
        if self.can_replay(record):
            self._machine.request(record, Decision.REPLAY)
            self._otherwise = None if otherwise is None else _guarded("replay", otherwise)
        return record.decision is Decision.REPLAY


def _asker() -> str:
    guard = running.get()
    return "a plugin" if guard is None else guard.key


def _intervene() -> None:
    if (guard := running.get()) is not None:
        guard.intervene()


def _guarded(method: str, callback: Callable[..., None]) -> Callable[..., None]:
    """The callback may run after the hook that gave it has returned."""
    guard = running.get()
    return callback if guard is None else guard.wrap(f"the callback of step.{method}()", callback)
