"""Turns events into the scalars and texts that experiment loggers take."""

from __future__ import annotations

import json
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from opwatch.encoding import plain
from opwatch.events.models import Common
from opwatch.events.problems import problem_facts
from opwatch.events.writer import QUIET_LEVELS
from opwatch.hosting.host import Host

_PREFIX = "opwatch"
_NOT_FINITE = ("nan", "inf", "-inf")  # as the log spells them
_SIGNALS = ("loss", "grad_norm", "lr", "duration_s", "data_wait_s", "skipped")
_MOST_STEPS = 10_000  # that wait to be taken

Alert = tuple[int, str, str]  # the step, the event's name, its message
Fields = Mapping[str, Any]


@dataclass
class Entry:
    """What the loggers get for one step."""

    scalars: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


class Relays:
    """A run's relays. Plugins give each of their records once, so it goes to all of them."""

    def __init__(self, host: Host) -> None:
        self.all: WeakSet[Relay] = WeakSet()
        #: A trainer is running under a monitor that is not its callback's.
        self.has_trainer = False
        self._host = host

    def collect(self) -> None:
        for guard, ask in self._host.having("stats_for_loggers"):
            guard.call("stats_for_loggers", self._collect, guard.key, ask)

    def _collect(self, plugin: str, ask: Callable[[], Iterable[Fields] | None]) -> None:
        for fields in map(plain, ask() or ()):
            if not (type(fields) is dict and type(fields.get("step")) is int and "name" in fields):
                raise ValueError(f"a record needs a whole `step` and a `name`, unlike {fields!r}")
            for relay in self.all:
                relay.see({**fields, "event": "_stats", "level": "info", "plugin": plugin})


class Relay:
    """Turns events into what [loggers](trainers.md#in-the-loggers) take."""

    def __init__(self, relays: Relays) -> None:
        #: While this is set and `has_trainer`, the trainer takes the entries whenever it logs.
        self.for_trainer = False
        self._relays = relays
        self._lock = threading.RLock()  # plugins also log from autograd's threads and their own
        self._alerts: list[Alert] = []
        self._counts = Counter[str]()
        self._steps: deque[Fields] = deque(maxlen=_MOST_STEPS)
        self._latest: dict[tuple[str | None, str, str], Fields] = {}  # by plugin, name and call
        relays.all.add(self)

    @property
    def has_alerts(self) -> bool:
        """Whether a warning or an error is waiting."""
        return bool(self._alerts)

    @property
    def has_trainer(self) -> bool:
        """Whether a trainer's callback is running."""
        return self._relays.has_trainer

    def see(self, event: Fields) -> None:
        """Take in one event, as `on_event` gets it."""
        name, step = event["event"], event["step"]
        if not isinstance(step, int):  # a plugin may log any `step=`
            return
        with self._lock:
            if event["level"] not in QUIET_LEVELS:
                self._alerts.append((step, name, _text(event)))
            elif name == "step" and event["plugin"] is None:
                self._steps.append(event)
            elif name.endswith("_stats") and "name" in event and event.get("training", True):
                self._latest[event["plugin"], str(event["name"]), str(event.get("call", 0))] = event

    def take(
        self, statistics: bool, share: Callable[[str], list[str]] | None = None
    ) -> dict[int, Entry]:
        """Each step's `scalars` and `texts`. With `share`, they hold every rank's warnings."""
        if statistics:
            self._relays.collect()
        with self._lock:
            alerts, self._alerts = self._alerts, []
            steps, self._steps = self._steps, deque(maxlen=_MOST_STEPS)
            latest, self._latest = (self._latest, {}) if statistics else ({}, self._latest)
        if share is not None:
            ranks = [Counter(map(tuple, json.loads(text))) for text in share(json.dumps(alerts))]
            merged = Counter[Alert]()
            for each in ranks:
                merged |= each  # what every rank says counts once
            alerts = list(merged.elements())
        entries = defaultdict[int, Entry](Entry)
        for event in steps:
            known = (key for key in _SIGNALS if event.get(key) is not None)
            entries[event["step"]].scalars |= {f"{_PREFIX}/{k}": float(event[k]) for k in known}
        for step, name, message in sorted(alerts, key=lambda alert: alert[0]):
            self._counts[name] += 1
            entries[step].scalars[f"{_PREFIX}/{name}"] = self._counts[name]
            texts, tag = entries[step].texts, f"{_PREFIX}/{name}/message"
            texts[tag] = f"{texts[tag]}\n\n{message}" if tag in texts else message
        for (plugin, name, call), event in latest.items():
            stem = f"{_PREFIX}/{plugin}/{_tag(name)}" + (f"/call_{call}" if call != "0" else "")
            for key, value in event.items():
                is_text = key in ("name", "plugin")
                if isinstance(value, float) or (value in _NOT_FINITE and not is_text):
                    entries[event["step"]].scalars[f"{stem}/{key}"] = float(value)
        return dict(sorted(entries.items()))


def _text(event: Fields) -> str:
    own = {key: value for key, value in event.items() if key not in Common.model_fields}
    facts = problem_facts(event) if event["event"] == "problem" else {}
    lines = [f"  {label:8} {text}" for label, text in facts.items()]
    return "\n".join([str(event.get("message") or json.dumps(own)), *lines])


def _tag(name: str) -> str:
    """MLflow refuses `#`, and some of its stores `:` or a path with `.` as a part."""
    kind, _, rest = name.partition(":")
    path, _, pick = rest.partition("#")
    return "/".join(filter(None, (kind, "root" if path == "." else path, pick)))
