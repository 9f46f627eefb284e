"""Warnings of non-finite values that have done the weights no harm."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from opwatch.plugin import Pass, Step
from opwatch_plugins.nan_check.damage import Damage, DamageCheck, Guarded, losses
from opwatch_plugins.nan_check.diagnosis import Diagnosis, Verdict
from opwatch_plugins.nan_check.ledger import Ledger
from opwatch_plugins.nan_check.reporter import Reporter
from opwatch_plugins.nan_check.values import NEGINF, Trace, Value

_REMEMBERED_STEPS = 16


class Advisories:
    def __init__(
        self, check: DamageCheck, ledger: Ledger, diagnosis: Diagnosis, reporter: Reporter
    ):
        #: Recent steps with an alarm, whose births say nothing about healthy ones.
        self.troubled: set[int] = set()
        #: GradScaler is in use, so an overflow in backward is its business.
        self.scaled = False
        self._check, self._ledger = check, ledger
        self._diagnosis, self._reporter = diagnosis, reporter
        self._lines: set[str | None] = set()

    def evaluation(self, outputs: Sequence[Tensor], passes: Sequence[Pass], traced: bool) -> None:
        guarded = [Guarded("output", None, tensor, passes[0]) for tensor in outputs]
        damage = [
            each
            for each in self._check.inspect(guarded, passes[0].size or 0)
            if each.tally.kinds != 1 << NEGINF or not each.to.tensor.dim()  # masked logits
        ]
        self._warn_of(damage, passes, traced, "during evaluation")
        self._ledger.settle(wait=False)

    def dropped_losses(self, step: Step, traced: bool) -> bool:
        """Warn if the loop itself threw a bad pass away, and say whether it did."""
        dropped = list(losses(step.passes, dropped=True))
        damage = self._check.inspect(dropped) if dropped and step.skipped else []
        self._warn_of(damage, step.passes, traced, "the loop dropped the gradients itself")
        return bool(damage)

    def unharmed_by_loss(self, step: Step, passes: Sequence[Pass], traced: bool) -> None:
        """For an update without an alarm. The values of its losses have reached the host."""
        bad = [each for each in passes if not math.isfinite(each.loss_value() or 0)]
        if not (guarded := list(losses(bad))):
            return
        self.troubled.add(step.index)
        damage = self._check.inspect(guarded)
        self._warn_of(damage, bad, traced, "the gradients are finite, so training goes on")

    def warn(self, verdict: Verdict | None, note: str) -> None:
        if verdict is not None and verdict.finding is not None:
            self._reporter.report(verdict.noting(note), "warn", bundle=False)

    def step_ended(self, index: int, healthy: bool) -> None:
        """On a GPU, the births that are known by now may be those of the step before."""
        if not healthy:
            self.troubled.add(index)
        ledger, flow = self._ledger, self._ledger.flow
        if flow.births:
            harmless = (b for b in flow.births if b.moment.step not in self.troubled)
            flow.familiar.update(birth.site for birth in harmless)
            flow.births.clear()
            flow.accidents.clear()
        hidden, ledger.hidden = ledger.hidden, []
        for trace, division in hidden:
            if division.moment.step not in self.troubled:
                self._warn_of_hidden(trace, division)
        if len(self.troubled) > _REMEMBERED_STEPS:
            self.troubled = set(sorted(self.troubled)[-_REMEMBERED_STEPS // 2 :])

    def _warn_of(
        self, damage: list[Damage], passes: Sequence[Pass], traced: bool, note: str
    ) -> None:
        if damage and traced:
            self.warn(self._diagnosis.traced(damage, passes, scaled=False), note)
        elif damage:
            verdict = self._diagnosis.untraced(damage, passes, None)
            self.warn(verdict, f"{note}; mode: every_op would name the op")

    def _warn_of_hidden(self, trace: Trace, division: Value) -> None:
        place, born = division.place, trace.origin.place
        if place is None or born is None or place.phase == "optimizer":
            return  # the check of the optimizer's state reports that
        if born.source not in self._lines and not (self.scaled and born.phase == "backward"):
            self._lines.add(born.source)
            ending = trace._replace(path=(*trace.path, place))
            verdict = self._diagnosis.of_trace(ending, [], [], division.moment.step)
            self.warn(verdict, f"{place.name} at {place.source} then turns it into zeros")
