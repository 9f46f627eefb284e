"""Brings the ranks to one verdict on a bad step, and acts on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from opwatch import NonFiniteError
from opwatch.plugin import Context, Finding, Step
from opwatch_plugins.nan_check.config import NanCheckConfig
from opwatch_plugins.nan_check.damage import Damage, DamageCheck
from opwatch_plugins.nan_check.diagnosis import HARMLESS, Diagnosis, Standing, Verdict, is_scaled
from opwatch_plugins.nan_check.ledger import Ledger
from opwatch_plugins.nan_check.reporter import Reporter, is_notable

ARMED_STEPS = 20
_OF_NORM_LAYERS = ("running_mean", "running_var")  # Evaluation needs them as it needs weights.
_NO_FAULT = (Standing.ROUTINE, Standing.HARMLESS)


@dataclass
class Replay:
    """The loop has been asked to run a step again."""

    step: int
    #: What stands if the second run shows nothing.
    verdict: Verdict
    #: How many more checks the step takes to get as far as it had got.
    checks: int
    inexact: list[str]


class Judge:
    """Every method that takes a step talks to the other ranks, so all of them must call it."""

    def __init__(
        self,
        config: NanCheckConfig,
        context: Context,
        check: DamageCheck,
        ledger: Ledger,
        diagnosis: Diagnosis,
        reporter: Reporter,
    ) -> None:
        self._config, self._context, self._check, self._ledger = config, context, check, ledger
        self._diagnosis, self._reporter = diagnosis, reporter
        self.replay: Replay | None = None
        self.armed = range(0)
        self.rerunning = False
        self.reported_step: int | None = None
        self.warnings_in_a_row = 0
        #: An update with bad gradients went ahead, so bad weights are no news.
        self.let_through = False
        #: The device has put a bad buffer back before it was named, so the host must see the next.
        self.seeks_buffer = False
        self._lost_gradients = False  # in the step that was decided late

    def traced(self, step: Step, damage: Sequence[Damage]) -> None:
        scaled = is_scaled(step, damage)
        verdict = self._diagnosis.traced(damage, step.forwards, scaled)
        verdict = self._find_sender(step, verdict, scaled)
        if self._config.strict and not any(each.is_lasting for each in damage):
            verdict = self.strict_verdict(step) or verdict
        if (replay := self.replay) is not None and step.replaying:
            self.replay = None
            self._ledger.keeps_calls = False
            if self._lowest(step, verdict)[0] in _NO_FAULT:
                verdict = self._after_clean_run(step, verdict, replay.verdict, replay.inexact)
        self.conclude(step, verdict, damage)

    def untraced(
        self,
        step: Step,
        damage: Sequence[Damage],
        optimizers: Sequence[Optimizer],
        updated_in: int | None,
        checks: int,
    ) -> None:
        verdict = self._diagnosis.untraced(damage, step.forwards, updated_in)
        lasting = any(each.is_lasting for each in damage)
        mine = [bool(damage), lasting, is_scaled(step, damage), step.can_replay, step.why_no_rerun]
        damaged, ruined, scaled, can_replay, obstacles = zip(*_share(step, mine), strict=True)
        obstacle = next(filter(None, obstacles), None)
        if not any(damaged):
            return
        if any(ruined):
            note = "the weights from before are gone, so the step cannot be run again"
            self.conclude(step, verdict.noting(note) if lasting else HARMLESS, damage)
            return
        if all(scaled):
            # An overflow with no cure also shows without a rerun, once the scale has fallen far
            # enough. A rerun of this healthy step would repeat what the model's code does aside.
            if obstacle is not None or self._config.only_ruin:
                return
            probe, _ = self._rerun(step, optimizers, zero_gradient=True)
            if self._lowest(step, probe)[0] == Standing.HARMLESS:
                return
            verdict = probe
        is_spared = self._is_spared(step, damage) or self._spared_buffers(step, verdict, damage)
        action = "warn" if is_spared else self._config.action
        if obstacle is not None and self._is_already_reported(step):
            self.conclude(step, HARMLESS, damage)
        elif action == "warn" and not is_notable(self.warnings_in_a_row + 1):
            self._reporter.count_again()
            self._go_on(damage, lasting=False)
        elif action == "raise" and all(can_replay):
            self.replay = Replay(step.index, verdict, checks, step.why_inexact)
            self._ledger.restart(keep_calls=True)
            step.replay(self.give_up_replay)
        elif obstacle is not None:
            self.conclude(
                step, verdict.noting(f"the step could not be run again: {obstacle}"), damage
            )
        else:
            self._judge_rerun(step, damage, optimizers, verdict)

    def late(
        self,
        step: Step,
        weights: Sequence[Damage],
        gradients: dict[str, float],
        optimizers: Sequence[Optimizer],
        updated_in: int | None,
    ) -> None:
        """The device has withheld the update. Of the step's tensors, only its losses are left."""
        if any(_share(step, bool(weights))):
            note = "the weights from before are gone, so the step cannot be run again"
            verdict = self._diagnosis.untraced(weights, step.forwards, updated_in)
            self.conclude(step, verdict.noting(note), weights)
            return
        first, self._lost_gradients = self._diagnosis.from_remains(step, gradients), bool(gradients)
        if obstacle := next(filter(None, _share(step, step.why_no_rerun)), None):
            self.conclude(step, first.noting(f"the step could not be run again: {obstacle}"), [])
        else:
            self._judge_rerun(step, [], optimizers, first)

    def captured(self, step: Step, damage: Sequence[Damage]) -> None:
        note = "the step ran inside the loop's own CUDA graph, whose update has been applied"
        self.conclude(step, self._diagnosis.untraced(damage, [], step.index).noting(note), damage)

    def strict_verdict(self, step: Step | None) -> Verdict | None:
        """The first non-finite output. Under `warn`, the others are logged here."""
        self._ledger.settle(wait=True)
        traces, self._ledger.outputs = list(self._ledger.outputs.values()), {}
        passes = [*(step.forwards if step else ()), self._context.current_pass]
        shown = traces[: 20 if self._config.action == "warn" else 1]
        verdicts = [self._diagnosis.of_trace(trace, [], passes) for trace in shown]
        verdicts = [each for each in verdicts if each.finding is not None]
        for other in verdicts[1:]:
            self._reporter.report(other, "warn", bundle=False)
        return next(iter(verdicts), None)

    def conclude(self, step: Step | None, verdict: Verdict, damage: Sequence[Damage]) -> None:
        """Without a step, the other ranks are not asked and nothing can be skipped."""
        lasting = step is None or step.captured or any(each.is_lasting for each in damage)
        standing, rank, lasting, unsure = self._lowest(step, verdict, lasting)
        if standing == Standing.FROM_ANYWHERE and self._is_already_reported(step):
            standing = Standing.HARMLESS  # ruined shards, gathered
        if standing in _NO_FAULT:
            if self._check.given_up:  # the weights that were ruined have ruined more
                self._give_up(damage)
                self.let_through |= standing == Standing.HARMLESS and not lasting
            return
        buffers = None if lasting else self._spared_buffers(step, verdict, damage)
        if buffers is not None:
            action, note = "warn", "only a buffer is bad and no gradient, so training goes on"
        else:
            action, note = self._action(step, standing, lasting, damage)
        self.reported_step = self._context.step
        finding = None
        if rank == self._context.rank:
            if unsure:
                verdict = verdict.noting("the ranks share the value, so it may be another's")
            finding = self._reporter.report(verdict.noting(note), action)
        if action == "raise":
            texts = _share(step, finding and finding.to_dict())
            raise NonFiniteError(finding or Finding.from_dict(next(filter(None, texts))))
        if action == "skip" and step is not None:
            step.skip()
        elif buffers is not None:
            self._check.overlook(buffers)
            self.seeks_buffer = not buffers
        else:
            self._go_on(damage, lasting)

    def give_up_replay(self, raising: bool = True) -> None:
        replay, self.replay = self.replay, None
        self._ledger.restart()
        if replay is not None and replay.verdict.finding is not None:
            verdict = replay.verdict.noting("the loop ended before it had run the step again")
            finding = self._reporter.report(verdict, "raise")
            if raising:
                raise NonFiniteError(finding)

    def _judge_rerun(
        self, step: Step, damage: Sequence[Damage], optimizers: Sequence[Optimizer], first: Verdict
    ) -> None:
        verdict, left_out = self._rerun(step, optimizers, zero_gradient=False)
        if self._lowest(step, verdict)[0] in _NO_FAULT:
            if self._spared_buffers(step, first, damage) is None:
                verdict = self._after_clean_run(step, verdict, first, step.why_inexact, left_out)
            elif not self._is_explained(step, verdict):
                verdict = first  # The loop or another rank may have written the buffer.
        elif first.finding is not None and not step.decided_late:
            verdict = verdict.with_damage(first.finding.damage)  # that of the loop's own run
        self.conclude(step, verdict, damage)

    def _after_clean_run(
        self,
        step: Step,
        second: Verdict,
        first: Verdict,
        inexact: list[str],
        left_out: str | None = None,
    ) -> Verdict:
        if any(_share(step, bool(first.finding and first.finding.op))):
            return first  # from a run without the loss scale
        if self._is_explained(step, second):
            return second
        if left_out := next(filter(None, _share(step, left_out)), None):
            if self._is_already_reported(step):
                return HARMLESS
            advice = "mode: every_op covers the rest"
            return first.noting(f"{left_out}; {advice}")
        start = step.index + 1 + step.decided_late  # the next one has run already
        self.armed = range(start, start + ARMED_STEPS)
        why = (
            f"which proves little: {', and '.join(inexact)}"
            if inexact
            else "though it was exact, so a hardware fault is likely, or state that a rewind misses"
        )
        return first.noting(
            f"run again, the step came out clean, {why}; every op is checked for the next "
            f"{ARMED_STEPS} steps"
        )

    def _is_explained(self, step: Step, second: Verdict) -> bool:
        """A second run may have shown a mask, or a value that has been reported already."""
        return any(_share(step, second.standing == Standing.ROUTINE or self._check.explained))

    def _rerun(
        self, step: Step, optimizers: Sequence[Optimizer], zero_gradient: bool
    ) -> tuple[Verdict, str | None]:
        self.rerunning = True
        try:
            verdict, left_out = self._diagnosis.rerun(step, optimizers, zero_gradient)
        finally:
            self.rerunning = False
        verdict = self._find_sender(step, verdict, not zero_gradient and is_scaled(step, []))
        return verdict, left_out

    def _find_sender(self, step: Step, verdict: Verdict, scaled: bool) -> Verdict:
        """If the ranks with damage all got it from a collective, ask who put it in."""
        if self._lowest(step, verdict)[0] != Standing.FROM_ANYWHERE:
            return verdict
        damage = max(_share(step, verdict.finding.damage if verdict.finding else []), key=len)
        sent = self._diagnosis.sent(step, scaled)
        return verdict if sent is None else sent.with_damage(damage)

    def _is_already_reported(self, step: Step | None) -> bool:
        return any(_share(step, self._check.holds_reported_ruin()))

    def _is_spared(self, step: Step, damage: Sequence[Damage]) -> bool:
        """Whether `only_ruin` leaves this step to the loop's loss scaler."""
        config = self._config
        if not config.only_ruin or config.action != "raise" or step.loss_scale is None:
            return False
        passes = all(each.to.role in ("loss", "param_grad") for each in damage)
        has_patience = self.warnings_in_a_row < config.max_skips
        return all(_share(step, passes and has_patience and step.overflowed))

    def _spared_buffers(
        self, step: Step | None, verdict: Verdict, damage: Sequence[Damage]
    ) -> list[str] | None:
        """If `only_ruin` lets the step pass for want of a bad gradient, all ranks' bad buffers."""
        if not self._config.only_ruin or self._config.action != "raise" or step is None:
            return None
        labels = [each.to.label for each in damage]
        if step.decided_late and verdict.finding is not None:  # Only a rerun has seen them.
            labels = verdict.finding.damage
        buffers = [each for each in labels if each.startswith("buffer:")]
        ruins = any(each.rstrip("'").endswith(_OF_NORM_LAYERS) for each in buffers)
        ruins |= self._lost_gradients if step.decided_late else not {*labels} <= {*buffers, "loss"}
        anywhere, named = zip(*_share(step, [ruins, buffers]), strict=True)
        spared = [label for own in named for label in own]
        return spared if (spared or step.decided_late) and not any(anywhere) else None

    def _action(
        self, step: Step | None, standing: int, lasting: bool, damage: Sequence[Damage]
    ) -> tuple[str, str]:
        action = self._config.action
        if not lasting and step is not None and self._is_spared(step, damage):
            return "warn", "the loss scaler withholds the update, so training goes on"
        if standing == Standing.LEFT_OUT:
            return "warn", "the config leaves this out of the check, so it is only a warning"
        if action != "skip":
            return action, ""
        if lasting or step is None:
            return "raise", "the value is already stored, so skipping the step would not help"
        if not (self._context.optimizers or self._context.named_parameters()):
            return "raise", "no optimizer or model holds the weights, so no update can be withheld"
        if step.skips_in_a_row >= self._config.max_skips:
            return "raise", f"{step.skips_in_a_row} steps in a row were skipped before (max_skips)"
        return "skip", "an earlier optimizer's update stays" if step.partly_applied else ""

    def _go_on(self, damage: Sequence[Damage], lasting: bool) -> None:
        self.warnings_in_a_row += 1
        self.let_through = not lasting
        self._give_up(damage)

    def _give_up(self, damage: Sequence[Damage]) -> None:
        """What stays bad would otherwise raise the alarm at every step."""
        for each in damage:
            if each.to.role in ("buffer", "param", "state"):
                self._check.give_up(each)

    def _lowest(
        self, step: Step | None, verdict: Verdict, lasting: bool = False
    ) -> tuple[int, int, bool, bool]:
        """The standing that counts, its rank, any rank's `lasting`, and whether it is a guess."""
        batch = None if verdict.of_pass is None else verdict.of_pass.batch
        borrowed = batch is not None and batch.borrowed  # then its owner has the same fault
        mine = [verdict.standing, borrowed, verdict.order, self._context.rank, lasting]
        all_ranks = _share(step, mine)
        standing, _, _, rank, _ = min(all_ranks)
        unsure = standing == Standing.FROM_ANYWHERE and len(all_ranks) > 1
        return standing, rank, any(each[-1] for each in all_ranks), unsure


def _share(step: Step | None, value: Any) -> list[Any]:
    return [value] if step is None else step.gather(value)
