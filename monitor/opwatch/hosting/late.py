"""`decide: late`: the device withholds a bad update by itself, and plugins hear of it later."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from opwatch.discovery.optimizers import Optimizers
from opwatch.recovery.controls import UpdateControl
from opwatch.recovery.rollback import EARLY_STEPS, Rollback
from opwatch.steps.checks import Checks
from opwatch.steps.machine import Decision, Outcome
from opwatch.steps.step import Step, StepMachine, StepRecord


class _Pending(NamedTuple):
    step: Step
    record: StepRecord
    checks: Checks


class LateDecisions:
    """At most one step is pending, and it is resolved before the next update."""

    def __init__(
        self,
        machine: StepMachine,
        optimizers: Optimizers,
        rollback: Rollback,
        resolved: Callable[[Step], None],
        warn: Callable[..., None],
    ) -> None:
        self._machine, self._optimizers, self._rollback = machine, optimizers, rollback
        self._resolved, self._warn = resolved, warn
        self._pending: _Pending | None = None
        self._overwrites_inputs = False  # so a rerun one step later would lack them

    def restorer(
        self, record: StepRecord, control: UpdateControl, checks: Checks
    ) -> Callable[[Tensor], None] | None:
        """What puts the buffers back on the device if a flag is set; None if the host must."""
        is_early = self._machine.steps_ended < EARLY_STEPS
        if is_early or self._overwrites_inputs or control.needs_host or not checks.all_withhold:
            return None
        if (
            record.updated
            or control.optimizer is None
            or self._optimizers.outstanding([control.optimizer])
        ):
            return None
        if any(each.loss_scale is not None for each in record.passes):
            return None  # only a rerun tells an overflow, which keeps the buffers, from a fault
        return self._rollback.device_restorer(control.device)

    def put(self, step: Step, record: StepRecord, checks: Checks) -> None:
        self._pending = _Pending(step, record, checks)

    def is_pending(self, record: StepRecord) -> bool:
        return self._pending is not None and self._pending.record is record

    def was_withheld(self) -> bool:
        """Waits for the pending step's flags, but for nothing queued after them."""
        return self._pending is not None and any(self._pending.checks.wait())

    def resolve(self, if_withheld: bool = True) -> None:
        """Let the plugins decide. For a step that was withheld, all ranks must do so together."""
        if self._pending is None or (not if_withheld and self.was_withheld()):
            return
        (step, record, checks), self._pending = self._pending, None
        raised, machine = checks.wait(), self._machine
        self._overwrites_inputs |= any(each.recording.is_overwritten for each in record.passes)
        outcome = Outcome.SKIPPED if any(raised) else Outcome.APPLIED
        with machine.looking_back(record):
            try:
                if not any(raised):
                    machine.resolve(record, outcome)
                checks.decide(raised)
            except BaseException:
                outcome = Outcome.RAISED if any(raised) else outcome
                raise
            finally:
                if any(raised):
                    machine.resolve(record, outcome)
                self._resolved(step)
            if any(raised) and record.decision is Decision.APPLY:
                self._warn(
                    "withheld_in_vain",
                    "the device withheld an update that then turned out harmless. Under "
                    "decide: now it would have been applied",
                )
