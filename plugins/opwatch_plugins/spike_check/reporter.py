"""Puts what was found into words, logs it within a rate, and saves a spike's bundle."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from opwatch.plugin import Context, Finding, save_bundle
from opwatch_plugins.spike_check.divergence import SIGNALS, Climb
from opwatch_plugins.spike_check.proof import Proof
from opwatch_plugins.spike_check.suspects import Suspect, details_of, names_of
from opwatch_plugins.spike_check.track import Assessment, Track

MAX_BUNDLES = 8
_REMEMBERED = 4096  # samples that have been named, and are not named again
_NOUNS = {"id": "sample", "index": "the sample at index", "row": "row"}
_DONE = {"warn": "", "skip": " The step is skipped.", "raise": ""}
_ADVICE = {
    "sample": "Look at the data that is named, and mend or remove it. `opwatch report` lists the "
    "worst samples of the whole run",
    "batch": "If the next steps are normal, this batch was bad: look at its samples, or set "
    "action: skip. If they are not, lower the learning rate, or clip the gradients",
    "state": "Taking out data will not help. Lower the learning rate, or clip the gradients",
    "not_reproduced": "Look for a nondeterministic kernel, code that changes the gradients after "
    "backward, or faulty hardware on this rank",
}

Action = Literal["warn", "skip", "raise"]


class Allowance:
    """So many at once, and then one for each so many steps."""

    def __init__(self, burst: int, steps: int) -> None:
        self._burst, self._steps = burst, steps
        self._left, self._at = float(burst), 0

    def has_room(self, step: int) -> bool:
        self._left = min(self._left + max(step - self._at, 0) / self._steps, self._burst)
        self._at = step
        return self._left >= 1

    def take(self) -> None:
        self._left -= 1


class Reporter:
    def __init__(self, context: Context, max_bundle_bytes: int) -> None:
        self._context, self._max_bundle_bytes = context, max_bundle_bytes
        self._messages = Allowance(burst=20, steps=20)
        self._unreported = self._bundles = 0
        self.named: dict[str, None] = {}

    def is_news(self, suspects: Sequence[Suspect]) -> bool:
        return any(each.key not in self.named for each in suspects)

    def has_room(self, step: int) -> bool:
        return self._messages.has_room(step)

    def count_unreported(self) -> None:
        self._unreported += 1

    def samples(
        self, step: int, suspects: Sequence[Suspect], center: float, evidence: dict[str, Any]
    ) -> None:
        """Of an early step, once enough samples have been seen to judge them."""
        if not self.is_news(suspects):
            return
        if not self.has_room(step):
            return self.count_unreported()
        evidence = evidence | {"usual_sample_loss": center, "samples": details_of(suspects)}
        message = f"{_about(suspects, center)}."
        self._tell("bad_sample", message, _ADVICE["sample"], step, suspects, evidence)

    def spike(
        self,
        found: Assessment,
        track: Track,
        suspects: Sequence[Suspect],
        are_few: bool,
        proof: Proof,
        action: Action,
    ) -> str:
        """Returns the message."""
        signals, center = found.signals, found.scores and found.scores.center
        verdict, without = _verdict(found, proof), _norm_without(found, proof)
        kind = (
            "bad_sample" if are_few and verdict not in ("state", "not_reproduced") else "bad_batch"
        )
        grown = self._named(track.grown_most(signals)) if kind == "bad_batch" else {}
        rises = _rises(found)
        sentences: list[str | None]
        if kind == "bad_sample":
            sentences = [_about(suspects, center), rises and f"With it, {rises}"]
        else:
            why = "no few samples explain it" if found.scores else "each sample's loss is not known"
            if not (suspects or found.loss_spikes) and self._context.world_size > 1:
                why = "no rank's samples explain it"
            sentences = [f"{rises or 'the step spikes'}, and {why}", _growth(grown)]
        rate, before = signals.rate, track.last_rate
        if rate and before and rate > 2 * before:
            sentences.append(f"The learning rate has just risen from {before:.3g} to {rate:.3g}")
        sentences.append(_proof_text(proof, verdict, without))
        message = ". ".join(filter(None, sentences)) + "." + _DONE[action]
        evidence = evidence_of(found) | {
            "update_rms": track.last_update_rms,
            "usual_sample_loss": center,
            "samples": details_of(suspects),
            "growth": grown or None,
            "verdict": verdict,
            "rerun_loss": proof.loss,
            "rerun_grad_norm": proof.norm,
            "grad_norm_without": without,
            "why_no_proof": proof.why_not,
        }
        is_spike = found.loss_spikes or found.norm_spikes or proof.why_not is None
        evidence["bundle"] = self._save(found, suspects, message, action) if is_spike else None
        advice = _ADVICE.get(verdict or "") or _ADVICE[kind.removeprefix("bad_")]
        remembers = kind == "bad_sample"
        more = {"parameters": list(grown), "action": action}
        self._tell(kind, message, advice, signals.step, suspects, evidence, remembers, **more)
        return message

    def divergence(self, climb: Climb, step: int, reason: str | None) -> None:
        """With a `reason` why the loss may climb in a healthy run, it is no warning."""
        message = (
            f"the loss has climbed from {climb.lowest:.4g} to {climb.level:.4g} since about step "
            f"{climb.turned_at}, and stays there"
        )
        first = next(iter(climb.moved), None)
        if first is not None:
            at, before, now = climb.moved[first]
            when = "moved first" if at <= climb.turned_at else "followed"
            message += f"; {SIGNALS[first]} {when}, at step {at}, from {before:.3g} to {now:.3g}"
            first = first if at <= climb.turned_at else "loss"
        advice = f"Go back to a checkpoint from before step {climb.turned_at}, and "
        if reason is not None:
            message += f". {reason}"
            advice = (
                "This loss cannot show whether the run is healthy. Look at the reward or a "
                "held-out score, and lower the learning rate if that has got worse"
            )
        elif climb.is_new_stage:
            advice = "Nothing, if the data or the objective was meant to change at that step"
        elif first == "lr":
            advice += "keep the learning rate below what it was at that step"
        else:
            advice += "lower the learning rate. Also look at what changed in the data there"
        evidence = {
            "turned_at": climb.turned_at,
            "lowest_loss": climb.lowest,
            "loss": climb.level,
            "moved_first": first or "loss",
            "moved": {
                n: dict(zip(("step", "from", "to"), v, strict=True)) for n, v in climb.moved.items()
            },
        }
        level: Any = "info" if climb.is_new_stage or reason else "warning"
        self._context.report_problem(
            "divergence", message, advice, level=level, step=step, evidence=evidence
        )

    def _tell(
        self,
        kind: str,
        message: str,
        advice: str,
        step: int,
        suspects: Sequence[Suspect],
        evidence: dict[str, Any],
        remembers: bool = True,
        **more: Any,
    ) -> None:
        self._messages.take()
        if self._unreported:
            message += f" Since the last message, {self._unreported:,} others have gone unreported."
            evidence, self._unreported = evidence | {"unreported": self._unreported}, 0
        if remembers:
            keys = [*self.named, *(each.key for each in suspects if each.key is not None)]
            self.named = dict.fromkeys(keys[-_REMEMBERED:])
        names, named_by = names_of(suspects)
        evidence = {name: value for name, value in evidence.items() if value not in (None, [])}
        self._context.report_problem(
            kind,
            message,
            advice,
            step=step,
            evidence=evidence,
            samples=names,
            named_by=named_by,
            **more,
        )

    def _named(self, grown: list[tuple[Tensor, float | None]]) -> dict[str, float | None]:
        names = {id(p): name for name, p in self._context.named_parameters().items()}
        return {names[id(p)]: growth for p, growth in grown if id(p) in names}

    def _save(
        self, found: Assessment, suspects: Sequence[Suspect], message: str, action: Action
    ) -> str | None:
        context, signals = self._context, found.signals
        has_room = self._bundles < MAX_BUNDLES or action == "raise"
        if not (self._max_bundle_bytes and has_room and signals.passes):
            return None
        self._bundles += 1
        batch = suspects[0].batch if suspects else len(signals.passes) - 1
        own = [each.sample for each in suspects if each.batch == batch]
        by_id = all(each.id is not None for each in own)
        names = [each.id if by_id else each.row for each in own]
        finding = Finding(
            step=signals.step,
            rank=context.rank,
            phase="forward" if found.loss_spikes or found.far else "backward",
            kind="spike",
            batch=batch,
            samples=[name for name in names if name is not None],
            named_by="id" if by_id else "row",
            dataset_indices=[s.dataset_index for s in own if s.dataset_index is not None],
            dataset=own[0].dataset if own else None,
            note=message,
            action=action,
        )
        stem = f"step-{signals.step:06}-rank-{context.rank:03}"
        try:
            stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            folder = next(f for f in map(context.plugin_dir.joinpath, stems) if not f.exists())
            why = "a spike is not born in one op"
            saved = save_bundle(folder, finding, signals.passes[batch], why, self._max_bundle_bytes)
        except OSError:  # the problem is worth more than its bundle
            return None
        return saved.bundle


def evidence_of(found: Assessment) -> dict[str, Any]:
    return {
        "loss": found.signals.loss,
        "usual_loss": found.usual_loss,
        "grad_norm": found.signals.grad_norm,
        "usual_grad_norm": found.usual_norm,
        "lr": found.signals.rate,
    }


def _norm_without(found: Assessment, proof: Proof) -> float | None:
    """On the scale of the step's own norm, in case the loop scales its gradients after backward."""
    norm = found.signals.grad_norm
    if proof.norm_without is None or not (proof.is_comparable and proof.norm and norm):
        return proof.norm_without
    return proof.norm_without * min(norm / proof.norm, 1)


def _verdict(found: Assessment, proof: Proof) -> str | None:
    signals, without = found.signals, _norm_without(found, proof)
    if proof.norm is None:
        return None
    half = (signals.grad_norm or 0) / 2
    if found.loss_spikes:
        rise, usual = (signals.loss or 0) - (found.usual_loss or 0), found.usual_loss or 0
        if proof.loss is not None and proof.loss - usual < rise / 4:
            return "not_reproduced"
    elif found.norm_spikes and proof.is_comparable and proof.norm < min(found.norm_limit, half):
        return "not_reproduced"
    if without is None:
        return "reproduced"
    whole = signals.grad_norm if proof.is_comparable else proof.norm
    remains = found.norm_spikes and without > max(found.norm_limit, (whole or 0) / 2)
    return "state" if remains else "data"


def _proof_text(proof: Proof, verdict: str | None, without: float | None) -> str | None:
    if proof.why_not is not None:
        return f"The step was not run again, since {proof.why_not}"
    whose = "the" if proof.is_comparable else "this rank's"
    again = f"Run again, {whose} gradient norm is {proof.norm:.3g}"
    if verdict == "not_reproduced":
        loss = "" if proof.loss is None else f" and the loss {proof.loss:.4g}"
        why = " and ".join(proof.inexact) or "it may come from nondeterminism or the hardware"
        return f"{again}{loss}, so the spike does not repeat: {why}"
    if without is None:
        return f"{again}, so the spike repeats"
    if verdict == "state":
        return f"{again}, and still {without:.3g} without the worst samples: the model is at fault"
    return f"{again}, and {without:.3g} without what is named"


def _about(suspects: Sequence[Suspect], center: float | None) -> str:
    worst, (names, named_by) = suspects[0], names_of(suspects)
    who = f"{_NOUNS[named_by]} {names[0]}" if named_by else "a sample"
    if named_by == "row" and worst.batch:
        who += f" of batch {worst.batch} of the step"
    if (span := worst.sample.span) is not None:
        who = f"the document at tokens {span[0]}:{span[1]} of {who}"
    if worst.text:
        who += f" ({worst.text[:60]!r})"
    if worst.loss is not None and center is not None:
        text = f"{who} has a loss of {worst.loss:.4g}, where {center:.4g} is usual"
    else:
        text = f"{who} makes {worst.gradient_share or 0:.0%} of a layer's gradient"
    if others := len(suspects) - 1:
        text += f", and {others} more {'stand' if others > 1 else 'stands'} out too"
    if worst.worst_tokens:
        tokens = (f"{at}" if t is None else f"{at} {t!r}" for at, _, t in worst.worst_tokens[:3])
        text += f". Its worst tokens are at {', '.join(tokens)}"
    return text


def _rises(found: Assessment) -> str:
    signals, parts = found.signals, []
    if found.loss_spikes:
        parts.append(f"the loss rose to {signals.loss:.4g} from about {found.usual_loss:.4g}")
    if found.norm_spikes:
        parts.append(
            f"the gradient norm rose to {signals.grad_norm:.4g} from about {found.usual_norm:.4g}"
        )
    return " and ".join(parts)


def _growth(grown: dict[str, float | None]) -> str | None:
    parts = [
        name if x is None else f"{name} ({x:.3g} times)" for name, x in list(grown.items())[:3]
    ]
    return f"Gradients grew most in {', '.join(parts)}" if parts else None
