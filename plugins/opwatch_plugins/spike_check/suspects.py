"""The samples that a problem names, with what is known of each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from opwatch.plugin import Pass, Sample
from opwatch_plugins.spike_check.signals import Signals

_WORST_TOKENS, _DESCRIBED, _TEXT = 5, 8, 200

NamedBy = Literal["id", "index", "row"]


@dataclass
class Suspect:
    sample: Sample
    #: Which of the step's passes it was in.
    batch: int
    loss: float | None = None
    count: int | None = None
    gradient_share: float | None = None
    worst_tokens: list[tuple[int, float, str | None]] = field(default_factory=list)

    @property
    def key(self) -> str | None:
        """What it is known by from epoch to epoch."""
        sample = self.sample
        is_named = sample.id is not None or sample.dataset_index is not None
        return repr((sample.id, sample.dataset_index, sample.span)) if is_named else None

    @property
    def text(self) -> str | None:
        text = self.sample.content or self.sample.text
        return text and text[:_TEXT]

    def details(self) -> dict[str, Any]:
        sample = self.sample
        tokens = [{"at": at, "loss": loss, "text": text} for at, loss, text in self.worst_tokens]
        known = {
            "id": sample.id,
            "dataset_index": sample.dataset_index,
            "batch": self.batch,
            "row": sample.row,
            "span": sample.span and list(sample.span),
            "loss": self.loss,
            "count": self.count,
            "gradient_share": self.gradient_share,
            "text": self.text,
            "worst_tokens": tokens or None,
        }
        return {name: value for name, value in known.items() if value is not None}


def by_loss(signals: Signals, places: Iterable[int]) -> list[Suspect]:
    """`places` count through the passes. The names are established afresh, which waits."""
    owners = [
        (n, at) for n, (_, each) in enumerate(signals.samples) for at in range(len(each.loss))
    ]
    suspects: list[Suspect] = []
    for place in places:
        number, at = owners[place]
        of_pass, stored = signals.samples[number]
        exact = of_pass.sample_losses(exact=True)
        # The same elements give the same loss, whichever sample they turn out to be of.
        same = [] if exact is None else (exact.loss == stored.loss[at]).nonzero()[0].tolist()
        if exact is not None and same:
            at = at if at in same else same[0]
            tokens = exact.worst_tokens(at, _WORST_TOKENS) if len(suspects) < _DESCRIBED else []
            loss, count = float(exact.loss[at]), int(exact.count[at])
            batch = signals.passes.index(of_pass)
            suspects.append(Suspect(exact.sample(at), batch, loss, count, None, tokens))
    return suspects


def everyone(signals: Signals) -> list[Suspect]:
    """The step's samples, worst first if their losses are known."""
    losses = [loss for _, each in signals.samples for loss in each.loss.tolist()]
    if found := by_loss(signals, sorted(range(len(losses)), key=lambda at: -losses[at])):
        return found
    return [Suspect(s, n) for n, each in enumerate(signals.passes) for s in each.samples()]


def by_pass(signals: Signals, suspects: Sequence[Suspect]) -> dict[Pass, list[Sample]]:
    passes = enumerate(signals.passes)
    return {each: [s.sample for s in suspects if s.batch == n] for n, each in passes}


def names_of(suspects: Sequence[Suspect]) -> tuple[list[int | str], NamedBy | None]:
    ways: dict[NamedBy, str] = {"id": "id", "index": "dataset_index", "row": "row"}
    for way, member in ways.items():
        names = [getattr(each.sample, member) for each in suspects]
        if names and None not in names:
            return list(dict.fromkeys(names)), way
    return [], None


def details_of(suspects: Sequence[Suspect]) -> list[dict[str, Any]]:
    return [each.details() for each in suspects[:_DESCRIBED]]
