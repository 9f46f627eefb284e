"""Tells of selectors that get no tensor, since silence would look like a healthy run."""

from __future__ import annotations

from collections.abc import Iterable

from opwatch.batches.stream import Current
from opwatch.discovery.models import Models
from opwatch.errors import ConfigError
from opwatch.events.writer import EventLog
from opwatch.taps.selected import MODULE_KINDS, Tap
from opwatch.taps.selector import ROOT
from opwatch.text import nearest


class Unmatched:
    def __init__(self, models: Models, current: Current, events: EventLog) -> None:
        self._models, self._current, self._events = models, current, events

    def at_start(self, taps: Iterable[Tap]) -> None:
        """With the models given, a misspelt path is known at once."""
        if self._models.given:
            self.refuse(taps)

    def refuse(self, taps: Iterable[Tap]) -> None:
        for tap in taps:
            names = self._names(tap)
            if names is not None and not any(map(tap.selector.matches, names)):
                raise ConfigError(self._complaint(tap))

    def after_step(self, due: Iterable[Tap], worked: bool) -> None:
        """A step that has not `worked` was one of a pass over the data alone, and shows nothing."""
        for tap in due:
            if tap.lacking is not None and not tap.reported:
                self._report(tap)
            elif not (tap.fired or tap.reported or tap.owner.failure):
                tap.missed = True
                if worked and (self._models.in_use or self._names(tap) is None):
                    self._report(tap)

    def at_end(self, taps: Iterable[Tap], had_steps: bool) -> None:
        # Paths prove nothing once the model is gone, or in a script that never got to work.
        judged = self._models.in_use or (had_steps and not self._models.any_found)
        for tap in taps:
            names = self._names(tap) if judged else None
            unmatched = names is not None and not any(map(tap.selector.matches, names))
            if (unmatched or tap.missed) and not (tap.fired or tap.reported or tap.owner.failure):
                self._report(tap)

    def _report(self, tap: Tap) -> None:
        tap.reported = True
        fields = {"selector": str(tap.selector), "message": tap.lacking or self._complaint(tap)}
        self._events.logger(tap.plugin).warning("selector_unmatched", **fields)

    def _complaint(self, tap: Tap) -> str:
        names, selector = self._names(tap), tap.selector
        if names is None and selector.kind == "batch" and self._current.batch is not None:
            names = list(self._current.batch.fields)
        models = self._models
        gone = selector.kind != "batch" and models.any_found and not models.in_use
        if names is None or gone or any(map(selector.matches, names)):
            return f"{tap.plugin}: the selector {str(selector)!r} got no tensor in its first step"
        close = nearest(selector.glob, [name or ROOT for name in names], cutoff=0)
        hint = "" if close is None else f"; the nearest is '{selector.kind}:{close}'"
        return f"{tap.plugin}: the selector {str(selector)!r} matches nothing{hint}"

    def _names(self, tap: Tap) -> list[str] | None:
        models, kind = self._models, tap.selector.kind
        if kind in MODULE_KINDS:
            return models.paths()
        if kind in ("param", "param_grad", "buffer"):
            return models.tensor_paths(buffers=kind == "buffer")
        return None
