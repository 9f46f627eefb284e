"""Decides what a step's signals mean, alone or with the other ranks, and acts on a spike."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median
from typing import Any

from opwatch import SpikeError
from opwatch.plugin import Context, Step
from opwatch_plugins.spike_check import suspects as naming
from opwatch_plugins.spike_check.config import SpikeCheckConfig
from opwatch_plugins.spike_check.divergence import Block, Climb
from opwatch_plugins.spike_check.outliers import EARLY, SETTLED, Scores
from opwatch_plugins.spike_check.proof import Proof, prove
from opwatch_plugins.spike_check.reporter import Action, Allowance, Reporter, evidence_of
from opwatch_plugins.spike_check.shifts import Shifts
from opwatch_plugins.spike_check.suspects import Suspect
from opwatch_plugins.spike_check.track import Assessment, Track

_MOST_HELD, _FEWEST_JUDGED = 64, 32
_TAKING_TURNS = 100  # steps; an optimizer that has rested for longer was of an earlier stage
_OTHERS_LAG = 6  # steps by which other ranks may be behind with reading theirs
_MOVED = "its update had been applied"
_LATE = f"{_MOVED}, as decide: late allows. For the proof, set decide: now"


@dataclass
class _Held:
    """An early sample that seems far out, until enough others have been seen."""

    step: int
    track: Track
    scores: Scores
    excess: float
    suspect: Suspect
    evidence: dict[str, Any]


class Judge:
    def __init__(self, config: SpikeCheckConfig, context: Context) -> None:
        self.reporter = Reporter(context, int(config.bundle_mb * 2**20))
        self.tracks: dict[str, Track] = {}
        self.shifts = Shifts(context)
        self._config, self._context = config, context
        self._reruns = Allowance(burst=4, steps=100)
        self._held: list[_Held] = []
        self._unexplained: list[tuple[Assessment, Track]] = []

    def alone(self, found: Assessment, track: Track) -> None:
        """For an update that has been applied. No other rank is waited for."""
        found.weigh_borderline()
        step, is_own = found.signals.step, found.loss_spikes or bool(found.far)
        spikes = found.loss_spikes or found.norm_spikes
        if (spikes or is_own or found.is_tail) and found.signals.is_finite:
            store = self._context.store()
            if store is not None and (found.signals.grad_norm or 0) > found.norm_limit:
                if is_own or found.is_tail:
                    store.set(f"explains {step}", "")
                elif not self._context.rank and self._is_news(found, track, spikes):
                    self._unexplained.append((found, track))
            if (is_own or (spikes and store is None)) and self._is_news(found, track, spikes):
                suspects, are_few = self._suspects(found)
                if suspects or spikes:
                    self._report(found, track, suspects, are_few, self._no_proof(), "warn")
        self._learn(found, track, spikes, applied=True)
        self._tell_unexplained(before=step - _OTHERS_LAG)

    def _tell_unexplained(self, before: float) -> None:
        """All ranks share the norm, so rank 0 tells of its spike unless a rank's samples do."""
        while self._unexplained and self._unexplained[0][0].signals.step < before:
            found, track = self._unexplained.pop(0)
            store = self._context.store()
            if store is None or not store.check([f"explains {found.signals.step}"]):
                self._report(found, track, [], False, self._no_proof(), "warn")

    def _no_proof(self) -> Proof:
        return Proof(self._why_no_proof() or (_LATE if self._context.decides_late else _MOVED))

    def together(self, step: Step, found: Assessment, track: Track) -> None:
        """Some rank has raised its flag, and the update has not been applied."""
        config, signals, context = self._config, found.signals, self._context
        if step.decided_late:  # the device has withheld it, whatever excuse there may be
            found.is_tail = False
        found.weigh_borderline()
        is_own = signals.is_finite and (found.loss_spikes or bool(found.far))
        own = {
            "rank": context.rank,
            "finite": signals.is_finite,
            "loss": found.loss_spikes,
            "norm": found.norm_spikes,
            "tail": found.is_tail,
            "own": is_own,
            "why_not": self._why_no_proof() or step.why_no_rerun,
        }
        ranks = step.gather(own)

        def anywhere(key: str) -> bool:
            return any(each[key] for each in ranks)

        spikes = anywhere("loss") or (anywhere("norm") and not anywhere("tail"))
        if not all(each["finite"] for each in ranks) or not (spikes or anywhere("own")):
            if step.decided_late:
                step.skip()
            return self._learn(found, track, spikes=False, applied=not step.decided_late)
        action: Action = config.action if spikes or step.decided_late else "warn"
        speaks = is_own or not anywhere("own")
        speaks = speaks and (action != "warn" or self._is_news(found, track, spikes))
        suspects, are_few = self._suspects(found) if speaks else ([], False)
        speaks &= spikes or (bool(suspects) and self.reporter.is_news(suspects))
        proof = Proof(next((each["why_not"] for each in ranks if each["why_not"]), None))
        has_room = action == "raise" or self._reruns.has_room(signals.step)
        wishes = step.gather([speaks, has_room])
        if proof.why_not is None and not all(room for _, room in wishes):
            proof = Proof("reruns are limited to one in 100 steps")
        if proof.why_not is None and any(wish for wish, _ in wishes):
            self._reruns.take()
            grown = [p for p, _ in track.grown_most(signals)] if found.norm_spikes else []
            proof = prove(context, step, signals, suspects if are_few else [], grown)
            if proof.suspects and not are_few and proof.rank in (None, context.rank):
                suspects, are_few = proof.suspects, True
        if not anywhere("own") and len(ranks) > 1:  # only the norm spikes, which all ranks share
            holders = [r["rank"] for r, has in zip(ranks, step.gather(are_few), strict=True) if has]
            known = proof.rank if proof.rank is not None else next(iter(holders), None)
            speaks &= context.rank == (ranks[0]["rank"] if known is None else known)
            suspects = [] if known is None else suspects
        message = self._report(found, track, suspects, are_few, proof, action) if speaks else None
        self._learn(found, track, spikes, applied=action == "warn")
        if action == "skip":
            step.skip()
        elif action == "raise":
            told = step.gather(message and f"step {signals.step}, rank {context.rank}: {message}")
            raise SpikeError(f"a spike at {next(filter(None, told), f'step {signals.step}')}")

    def finish(self) -> None:
        """A short run ends before its spread is settled."""
        self._release(is_last=True)
        self._tell_unexplained(before=math.inf)

    def _why_no_proof(self) -> str | None:
        return None if self._config.prove else "prove is off"

    def _is_news(self, found: Assessment, track: Track, spikes: bool) -> bool:
        if track.is_aftermath(found, spikes):
            return False
        if not (has_room := self.reporter.has_room(found.signals.step)):
            self.reporter.count_unreported()
        return has_room

    def _suspects(self, found: Assessment) -> tuple[list[Suspect], bool]:
        """Also whether they are a few that explain the step, and not all of its samples."""
        count = 0 if found.scores is None else len(found.scores.losses)
        explain = found.rest_is_usual and len(found.far) <= max(count // 3, 1)
        if found.far and (explain or not found.loss_spikes):
            suspects = naming.by_loss(found.signals, found.far)
            if suspects or not (found.loss_spikes or found.norm_spikes):
                return suspects, bool(suspects)
        return naming.everyone(found.signals), False

    def _report(
        self,
        found: Assessment,
        track: Track,
        suspects: list[Suspect],
        are_few: bool,
        proof: Proof,
        action: Action,
    ) -> str | None:
        reporter = self.reporter
        if action == "warn" and are_few and not reporter.is_news(suspects):
            return None
        if action == "skip" and not reporter.has_room(found.signals.step):
            reporter.count_unreported()
            return None
        return reporter.spike(found, track, suspects, are_few, proof, action)

    def _learn(self, found: Assessment, track: Track, spikes: bool, applied: bool) -> None:
        signals, scores = found.signals, found.scores
        if not signals.is_finite and (signals.loss is None or not found.scores):
            return  # nan_check's business
        if found.doubtful and scores and not spikes and not track.is_aftermath(found, spikes):
            for place in found.doubtful[: _MOST_HELD - len(self._held)][:4]:
                for suspect in naming.by_loss(signals, [place]):
                    excess, evidence = float(scores.excess[place]), evidence_of(found)
                    self._held.append(_Held(signals.step, track, scores, excess, suspect, evidence))
        track.add(found, spikes, applied)
        recent = signals.step - _TAKING_TURNS
        others = (each for each in self.tracks.values() if each is not track)
        track.is_adversarial = any(each.had_loss_at >= recent for each in others)
        if self._held:
            self._release(is_last=False)
        if signals.loss is None or not track.loss.first or self._context.rank:
            return
        norm = signals.grad_norm if signals.is_finite else None
        mix = next((losses.mix for _, losses in signals.samples), None)
        reading = Block(signals.step, signals.loss, signals.rate, signals.update_rms, norm, mix)
        start, is_signed = median(track.loss.first), track.loss.is_signed
        climb = track.divergence.see(reading, start, is_signed, track.is_adversarial)
        if climb is not None:
            self._tell_climb(climb, track, signals.step)

    def _tell_climb(self, climb: Climb, track: Track, step: int) -> None:
        reason = None if climb.is_driven else self.shifts.reason_for(climb.turned_at)
        if reason is not None:
            track.divergence.begin_stage()
            if track.excused_level is not None and climb.level < 10 * track.excused_level:
                return
            track.excused_level = abs(climb.level)
        self.reporter.divergence(climb, step, reason)

    def _release(self, is_last: bool) -> None:
        waiting, far = [], dict[int, list[_Held]]()
        for each in self._held:
            outliers = each.track.outliers
            # A loop with an optimizer for each task has many short tracks, and each is a chance of
            # a false alarm. So only a run's own end lowers the bar.
            is_over = is_last or each.track not in self.tracks.values()
            limit = outliers.limit(each.scores, caution=not is_last)
            if outliers.seen >= (_FEWEST_JUDGED if is_over else EARLY) and each.excess > limit:
                far.setdefault(each.step, []).append(each)
            elif outliers.seen < SETTLED and not is_over:
                waiting.append(each)
        self._held = waiting
        for step, held in far.items():
            suspects = [each.suspect for each in held]
            self.reporter.samples(step, suspects, held[0].scores.center, held[0].evidence)
