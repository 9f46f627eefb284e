"""Turns events into the scalars and texts that a trainer's loggers take."""

from __future__ import annotations

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opwatch.encoding import plain
from opwatch.events.writer import QUIET_LEVELS, Event
from opwatch.finding import Finding

_PREFIX = "opwatch"
_NOT_FINITE = ("nan", "inf", "-inf")  # as the log spells them

Alert = tuple[int, str, str]  # the step, the event's name, its message
Fields = Mapping[str, Any]


@dataclass
class Entry:
    """What the loggers get for one step."""

    scalars: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


class Relay:
    """Keeps every warning and error, and each tensor's latest statistics, until they are taken."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # plugins also log from autograd's threads and their own
        self._alerts: list[Alert] = []
        self._counts = Counter[str]()
        # By plugin, name and call: the step and the fields.
        self._latest: dict[tuple[str | None, str, str], tuple[int, Fields]] = {}

    @property
    def has_alerts(self) -> bool:
        return bool(self._alerts)

    def see(self, event: Event) -> None:
        fields = event.fields
        if not isinstance(event.step, int):  # a plugin may log any `step=`
            return
        with self._lock:
            if event.level not in QUIET_LEVELS:
                message = fields.get("message") or json.dumps(fields)
                self._alerts.append((event.step, event.name, str(message)))
            elif event.name.endswith("_stats") and "name" in fields:
                self._keep(event.plugin, event.step, fields)

    def collect(self, plugin: str, ask: Callable[[], Iterable[Fields] | None]) -> None:
        """The records of a plugin's `stats_for_loggers`."""
        for fields in map(plain, ask() or ()):
            if not (type(fields) is dict and type(fields.get("step")) is int and "name" in fields):
                raise ValueError(f"a record needs a whole `step` and a `name`, unlike {fields!r}")
            self._keep(plugin, fields["step"], fields)

    def _keep(self, plugin: str | None, step: int, fields: Fields) -> None:
        if fields.get("training", True):
            with self._lock:
                self._latest[plugin, str(fields["name"]), str(fields.get("call", 0))] = step, fields

    def add(self, finding: Finding) -> None:
        """A finding that another rank has logged."""
        with self._lock:
            self._alerts.append((finding.step, "nonfinite", str(finding)))

    def take(self, statistics: bool, share: Callable[[str], list[str]] | None) -> dict[int, Entry]:
        """The entries by step, in order. With `share`, they hold the alerts of every rank."""
        with self._lock:
            alerts, self._alerts = self._alerts, []
            latest, self._latest = (self._latest, {}) if statistics else ({}, self._latest)
        if share is not None:
            ranks = [Counter(map(tuple, json.loads(text))) for text in share(json.dumps(alerts))]
            merged = Counter[Alert]()
            for each in ranks:
                merged |= each  # what every rank says counts once
            alerts = list(merged.elements())
        entries = defaultdict[int, Entry](Entry)
        for step, name, message in sorted(alerts, key=lambda alert: alert[0]):
            self._counts[name] += 1
            entries[step].scalars[f"{_PREFIX}/{name}"] = self._counts[name]
            texts, tag = entries[step].texts, f"{_PREFIX}/{name}/message"
            texts[tag] = f"{texts[tag]}\n\n{message}" if tag in texts else message
        for (plugin, name, call), (step, fields) in latest.items():
            stem = f"{_PREFIX}/{plugin}/{_tag(name)}" + (f"/call_{call}" if call != "0" else "")
            for key, value in fields.items():
                if isinstance(value, float) or (value in _NOT_FINITE and key != "name"):
                    entries[step].scalars[f"{stem}/{key}"] = float(value)
        return dict(sorted(entries.items()))


def _tag(name: str) -> str:
    """MLflow refuses `#`, and some of its stores `:` or a path with `.` as a part."""
    kind, _, rest = name.partition(":")
    path, _, pick = rest.partition("#")
    return "/".join(filter(None, (kind, "root" if path == "." else path, pick)))
