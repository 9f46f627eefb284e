"""What one rank makes of the damage that it sees."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from torch import Tensor
from torch.optim import Optimizer

from opwatch.plugin import Context, Finding, OpCall, Pass, Step
from opwatch_plugins.nan_check.damage import Damage, DamageCheck, Guarded, Role
from opwatch_plugins.nan_check.describe import MAX_LISTED_TENSORS, Describer
from opwatch_plugins.nan_check.flow import likeliest
from opwatch_plugins.nan_check.ledger import Ledger
from opwatch_plugins.nan_check.scope import Scope
from opwatch_plugins.nan_check.tags import Tags
from opwatch_plugins.nan_check.values import (
    NAN,
    NEGINF,
    OUTSIDE,
    REMOTE,
    UNCHECKED,
    UNSET,
    Grade,
    Origin,
    Trace,
)

# No float16 gradient survives a scale below this, so an overflow that is still there has no cure.
LOWEST_SCALE = 2.0**-8
_HANDED_IN = "the value came from a part of the loop's own code that could not be run again"


class Standing(IntEnum):
    """Of the ranks' verdicts, the lowest counts."""

    BORN_HERE = 0
    LEFT_OUT = 1  # born where the config does not look
    ROUTINE = 2  # a lower loss scale cures it
    FROM_ANYWHERE = 3  # it may have come through a collective
    HARMLESS = 4


@dataclass(frozen=True)
class Verdict:
    standing: Standing
    finding: Finding | None = None
    order: int = 0
    of_pass: Pass | None = None
    call: OpCall | str = "an op's inputs are kept only when a step is run again, in mode: replay"

    def with_damage(self, labels: list[str]) -> Verdict:
        return replace(self, finding=self.finding and replace(self.finding, damage=labels))

    def noting(self, note: str) -> Verdict:
        return replace(self, finding=self.finding and with_note(self.finding, note))


def with_note(finding: Finding, note: str) -> Finding:
    return replace(finding, note="; ".join(filter(None, (finding.note, note))) or None)


HARMLESS = Verdict(Standing.HARMLESS)


class Diagnosis:
    def __init__(
        self, context: Context, check: DamageCheck, tags: Tags, ledger: Ledger, scope: Scope
    ) -> None:
        self._context, self._check, self._tags, self._ledger = context, check, tags, ledger
        self._scope, self._describer = scope, Describer(context, check)
        self._last_order = -1

    def traced(self, damage: Sequence[Damage], passes: Sequence[Pass], scaled: bool) -> Verdict:
        """The ops were watched. `scaled`: GradScaler is already dealing with an overflow."""
        if lasting := [each for each in damage if each.is_lasting]:
            damage = lasting  # the rest follows from that
        suspects = self._traces(damage)
        if not suspects:
            return HARMLESS
        trace, first = min(suspects, key=lambda suspect: suspect[0].rank)
        damage = [first, *(each for _, each in suspects if each is not first)]
        origin = trace.origin
        if origin.sort is OUTSIDE and origin.place is None:
            unseen = "no op on the bus wrote the value: a hook, a custom kernel or NumPy did"
            return self.untraced(damage, passes, None).noting(unseen)
        return _unless_routine(self.of_trace(trace, damage, passes), origin, scaled)

    def sent(self, step: Step, scaled: bool) -> Verdict | None:
        """The damage may lie in another rank's shard alone."""
        self._ledger.settle(wait=True)
        trace = likeliest(t for t in self._ledger.sent if t.origin.moment.step == step.index)
        if trace is None:
            return None
        return _unless_routine(self.of_trace(trace, [], step.forwards), trace.origin, scaled)

    def of_trace(
        self,
        trace: Trace,
        damage: Sequence[Damage],
        passes: Sequence[Pass],
        step: int | None = None,
    ) -> Verdict:
        origin = trace.origin
        finding, of_pass = self._describer.traced(trace, damage, passes, step)
        given_up = self._check.given_up
        inherited = finding.phase == "input" and finding.tensor in given_up
        if inherited or (given_up and origin.order == self._last_order and damage):
            self._check.explained = True
            return HARMLESS  # it follows from what has been reported
        if damage:
            self._last_order = origin.order
        standing = Standing.BORN_HERE
        if origin.sort is REMOTE:
            standing = Standing.FROM_ANYWHERE
        elif origin.sort is UNCHECKED or not self._scope.includes_finding(finding):
            standing = Standing.LEFT_OUT
        verdict = Verdict(standing, finding, origin.order, of_pass)
        if origin.is_input:
            return replace(verdict, call="the value is an input, so no op is guilty")
        return verdict if origin.call is None else replace(verdict, call=origin.call)

    def latest_accident(self, passes: Sequence[Pass]) -> Verdict | None:
        """The first accident of the last pass that had one, whether or not it did damage."""
        self._ledger.settle(wait=True)
        accidents = self._ledger.flow.accidents
        last = [t for t in accidents if t.origin.moment == accidents[-1].origin.moment]
        return self.of_trace(last[0], [], passes) if last else None

    def untraced(
        self, damage: Sequence[Damage], passes: Sequence[Pass], updated_in: int | None
    ) -> Verdict:
        """`updated_in` is the step whose update may have ruined the weights."""
        if not damage:
            return HARMLESS
        of_pass = None
        if lasting := [each for each in damage if each.is_lasting]:
            finding = self._describer.ruined(lasting, updated_in)
        else:
            finding, of_pass = self._describer.untraced(damage, passes)
        standing = Standing.FROM_ANYWHERE if finding.phase == "backward" else Standing.BORN_HERE
        if not self._scope.includes_phase(finding.phase):
            standing = Standing.LEFT_OUT
        order = int(finding.phase != "input")
        return Verdict(standing, finding, order, of_pass, "no op is known; the note says why")

    def from_remains(self, step: Step, gradients: dict[str, float]) -> Verdict:
        """For a step whose gradients and buffers are gone. `gradients` has the bad norms."""
        live = [each for each in step.passes if not each.dropped and each.loss is not None]
        losses = [Guarded("loss", None, each.unscaled_loss(), each) for each in live]
        if damage := self._check.inspect(losses):
            labels = ["loss", *gradients][:MAX_LISTED_TENSORS]
            return self.untraced(damage, step.forwards, None).with_damage(labels)
        finding = Finding(
            step=step.index,
            rank=self._context.rank,
            phase="backward" if gradients else "forward",
            kind="nan" if any(map(math.isnan, gradients.values())) or not gradients else "inf",
            damage=list(gradients)[:MAX_LISTED_TENSORS],
        )
        return Verdict(Standing.FROM_ANYWHERE, finding, call="no op is known; the note says why")

    def rerun(
        self, step: Step, optimizers: Sequence[Optimizer], zero_gradient: bool
    ) -> tuple[Verdict, str | None]:
        """The verdict on the step run again, and what the rerun left out, if anything."""
        check, passes = self._check, step.forwards
        self._ledger.restart(keep_calls=True)
        self._ledger.sent.clear()
        try:
            with step.rerun(zero_gradient) as rerun:
                role: Role = "loss" if rerun.complete else "output"
                outputs = [Guarded(role, None, tensor, each) for each, tensor in rerun.outputs]
                buffers = [
                    each._replace(tensor=rerun.buffers.get(each.name or "", each.tensor))
                    for each in check.buffers()
                ]
                damage = check.inspect([*outputs, *buffers, *check.gradients(optimizers)])
                scaled = not zero_gradient and is_scaled(step, damage)
                verdict = self.traced(damage, passes, scaled)
                if _is_handed_in(verdict) and not (rerun.complete and rerun.from_start):
                    return HARMLESS, _HANDED_IN
                return verdict, _left_out(rerun.complete, rerun.error, rerun.lacked)
        finally:
            self._ledger.restart()

    def of_error(self, tensors: list[Tensor], passes: Sequence[Pass], traced: bool) -> Verdict:
        """`tensors` hold the values that made PyTorch or the loop raise."""
        damage = self._suspect(tensors, passes[-1])
        if traced or not damage:
            return self.traced(damage, passes, scaled=False)
        self._ledger.restart(keep_calls=True)
        try:
            with self._context.rerun_to_error(tensors) as rerun:
                again = self._suspect(rerun.suspects, passes[-1])
                verdict = self.traced(again, passes, scaled=False)
                if verdict.finding and (rerun.from_start or not _is_handed_in(verdict)):
                    return verdict
        finally:
            self._ledger.restart()
        return self.untraced(damage, passes, None).noting("a rerun did not show where it was born")

    def _suspect(self, tensors: list[Tensor], of_pass: Pass) -> list[Damage]:
        guarded = [Guarded("output", None, tensor.detach(), of_pass) for tensor in tensors]
        found = self._check.inspect(guarded, of_pass.size or 0)
        return [each for each in found if each.tally.kinds != 1 << NEGINF]  # that is a mask

    def _traces(self, damage: Sequence[Damage]) -> list[tuple[Trace, Damage]]:
        values = [self._tags.examine(each.to.tensor) for each in damage]
        self._ledger.settle(wait=True)
        found = []
        for each, value in zip(damage, values, strict=True):
            trace = None if value is None else likeliest(value.traces)
            if trace is None:
                continue
            is_mask, is_unset = trace.grade <= Grade.LIKELY_MASK, trace.origin.sort is UNSET
            if each.to.role == "buffer" and (trace.grade <= Grade.GIVEN or is_unset):
                self._check.tolerate(each.to, each.tally.kinds)
                self._check.explained = True
            elif not (is_mask and each.to.role == "output" and each.to.tensor.dim()):
                found.append((trace, each))
        return found


def is_scaled(step: Step, damage: Sequence[Damage]) -> bool:
    """Whether this may be GradScaler's search for its scale."""
    if step.loss_scale is None or not all(_holds_scale(each.to) for each in damage):
        return False
    return step.overflowed and float(step.loss_scale) > LOWEST_SCALE


def _holds_scale(guarded: Guarded) -> bool:
    of_pass = guarded.of_pass
    return guarded.role == "param_grad" or (of_pass is not None and of_pass.loss_follows_scale)


def _is_handed_in(verdict: Verdict) -> bool:
    """Whether the value came into the rerun in a tensor that is no batch's and no model's."""
    found = verdict.finding
    return found is not None and found.phase == "input" and found.tensor is None


def _left_out(complete: bool, error: str | None, lacked: str | None) -> str | None:
    if error is not None:
        return f"run again, the model raised {error}"
    if lacked is not None:
        return f"the rerun lacked {lacked}, and the rest was clean"
    if not complete:
        return "a part of the way to the loss could not be run again, and the rest was clean"
    return None


def _unless_routine(verdict: Verdict, origin: Origin, scaled: bool) -> Verdict:
    if scaled and verdict.standing <= Standing.LEFT_OUT and _grows_with_scale(origin):
        return replace(verdict, standing=Standing.ROUTINE)
    return verdict


def _grows_with_scale(origin: Origin) -> bool:
    if origin.is_input or origin.place is None or origin.place.phase != "backward":
        return False
    if origin.sort is UNCHECKED:
        return True
    invalid = origin.kind == NAN and origin.rule.pointwise
    return not (origin.pole or origin.turned or origin.is_written or invalid)
