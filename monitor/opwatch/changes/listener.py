"""The job's side: looks for a ballot between steps, votes, and swaps the plugins."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from opwatch.changes.ballot import MOST_BYTES, Answer, Ballot, Request
from opwatch.changes.edits import Edits, changes_training, edit
from opwatch.config import PluginEntry, RunConfig
from opwatch.errors import ConfigError, OpwatchError
from opwatch.hosting.guard import Guard
from opwatch.runtime import Runtime
from opwatch.text import shorten

POLL_S = 0.5
LEAST_LEAD = 2  # steps: a rank may see a ballot one step later than its peer


@dataclass
class _Change:
    ballot: Ballot
    request: Request
    edits: Edits
    #: The new plugins, which are started, but which no plan holds yet.
    guards: dict[str, Guard] = field(default_factory=dict)
    promised: int = 0
    decision: Answer | None = None


class Listener:
    """Has at most one change in hand. `make` builds a plugin, outside the plan."""

    def __init__(
        self, runtime: Runtime, config: RunConfig, make: Callable[[PluginEntry], Guard]
    ) -> None:
        self._runtime, self._settings, self._make = runtime, config, make
        self._plugins = dict(config.plugins)
        self._change: _Change | None = None
        self._seen: set[str] = set()
        self._undos: dict[str, Edits] = {}  # of the last change
        self._polled = time.monotonic(), 0  # when, and after how many steps

    def between_steps(self) -> None:
        if self._change is None and time.monotonic() > self._polled[0] + POLL_S:
            self._poll()
        if self._change is not None:
            self._follow(self._change)

    def close(self) -> None:
        if (change := self._change) is not None:
            change.ballot.decide(Answer(refusal="the job ended before it took the change up"))
            self._drop()

    def _poll(self) -> None:
        events, (then, before) = self._runtime.events, self._polled
        now, steps = self._polled = time.monotonic(), self._runtime.machine.steps_ended
        for ballot in Ballot.all(events.run_dir, events.attempt):
            if ballot.name not in self._seen:
                self._seen.add(ballot.name)
                if ballot.decision() is None:
                    self._vote(ballot, steps_per_s=(steps - before) / (now - then))
                    return

    def _vote(self, ballot: Ballot, steps_per_s: float) -> None:
        events = self._runtime.events
        try:
            request = ballot.request()
            change = self._change = _Change(ballot, request, self._edits(request))
            self._prepare(change)
            lead = max(math.ceil(request.lead_s * steps_per_s), LEAST_LEAD)
            change.promised = self._runtime.machine.index + lead * (events.world_size > 1)
            ballot.vote(events.rank, Answer(step=change.promised))
        except Exception as error:  # whatever was asked for, the job goes on
            why = str(error) if isinstance(error, OpwatchError) else repr(error)
            where = f"rank {events.rank}: " if events.world_size > 1 else ""
            ballot.decide(Answer(refusal=shorten(where + why, MOST_BYTES // 8)))
            self._drop()
            return
        with suppress(OSError):
            ballot.count(events.world_size)

    def _edits(self, request: Request) -> Edits:
        if request.undoes is not None:
            if request.undoes not in self._undos:
                raise ConfigError("another change has come since")
            return self._undos[request.undoes]
        plugins = {key: entry.resolved() for key, entry in self._plugins.items()}
        loaded = {entry.use: entry.plugin_class for entry in self._plugins.values()}
        return edit(self._settings, plugins, request.overrides, loaded)

    def _prepare(self, change: _Change) -> None:
        host = self._runtime.host
        for key in sorted(change.edits.keys() & self._plugins.keys()):
            if not (host.guards[key].guest or host.only_observes(host.guards[key])):
                raise changes_training(key)
        for key, entry in change.edits.items():
            if entry is not None:
                guard = change.guards[key] = self._make(entry)
                host.start_aside(guard)
                self._check(guard)

    def _check(self, guard: Guard) -> None:
        if not self._runtime.host.only_observes(guard):
            raise changes_training(guard.key)
        if guard.failure is not None:
            raise guard.failure
        self._runtime.unmatched.refuse(self._runtime.host.watches_of(guard))

    def _follow(self, change: _Change) -> None:
        index = self._runtime.machine.index
        change.decision = change.decision or change.ballot.decision()
        if change.decision is None and index >= change.promised:
            change.decision = change.ballot.decide(Answer())
        if change.decision is None:
            return
        if change.decision.step is None:
            self._drop()
        elif index >= change.decision.step:
            self._change = None
            self._apply(change)

    def _apply(self, change: _Change) -> None:
        self._undos = {change.ballot.name: {key: self._plugins.get(key) for key in change.edits}}
        for key, entry in change.edits.items():
            self._runtime.host.swap(key, change.guards.get(key))
            if entry is None:
                self._plugins.pop(key, None)
            else:
                self._plugins[key] = entry
        self._runtime.host.replan()
        asked = ", ".join(change.request.overrides) or "the last change is taken back"
        self._runtime.log.info(
            "config_changed",
            step=self._runtime.machine.index,
            change=change.ballot.name,
            overrides=change.request.overrides,
            touched=list(change.edits),
            plugins={key: entry.resolved() for key, entry in self._plugins.items()},
            message=f"the config has changed: {asked}",
        )

    def _drop(self) -> None:
        change, self._change = self._change, None
        for guard in () if change is None else change.guards.values():
            self._runtime.host.retire(guard)
