"""The event log: structlog loggers of our own, which write one file for each rank."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from opwatch.distributed.launch import Launch
from opwatch.encoding import plain
from opwatch.events import console
from opwatch.events.folder import events_path
from opwatch.events.lines import LineFile
from opwatch.events.membership import Membership
from opwatch.text import inline

SCHEMA_VERSION = 1

_BoundLogger: Any = structlog.make_filtering_bound_logger(logging.DEBUG)
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode
QUIET_LEVELS = ("debug", "info")
_MAX_HELD = 1000


class Event(NamedTuple):
    name: str
    timestamp: str
    level: str
    step: Any
    plugin: str | None
    fields: dict[str, Any]


class EventLog:
    """Every event is in its file when the call that logs it returns.

    The exception is a worker that may yet learn its rank from a process group: it holds its first
    events until the group exists, a step ends or something goes wrong. So `run_dir`, `run_id`,
    `attempt`, `rank` and `world_size` can change once, and should be read when they are needed.
    """

    def __init__(self, run_dir: Path | None, step: Callable[[], int]) -> None:
        self.muted: set[str] = set()
        self.subscribers: list[Callable[[Event], None]] = []  # called on the thread that logs
        self._step = step
        self._lock = threading.RLock()
        self._member = Membership(run_dir)
        self._file: LineFile | None = None
        self._held: list[Event] = []
        self._start: Event | None = None
        self._lost = 0
        self._warned = self._closed = self._withdrawn = self._in_burst = False

    @property
    def run_dir(self) -> Path:
        return self._current().use_folder()

    @property
    def run_id(self) -> str:
        return self._current().attempt.run_id

    @property
    def attempt(self) -> int:
        return self._current().attempt.number

    @property
    def rank(self) -> int:
        return self._current().launch.rank

    @property
    def world_size(self) -> int:
        return self._current().launch.world_size

    @property
    def launch_round(self) -> int:
        return self._current().launch.round

    @property
    def launch_name(self) -> str:
        return self._current().launch.name

    def logger(self, plugin: str | None) -> FilteringBoundLogger:
        """The logger of a plugin, or the core's. It ignores structlog's global configuration."""
        processors = [structlog.processors.format_exc_info, partial(self._record, plugin)]
        logger: FilteringBoundLogger = _BoundLogger(None, processors, {})
        return logger

    def line(self, event: Event) -> dict[str, Any]:
        """The event as it stands in the file."""
        line = self._head(event)
        for key, value in event.fields.items():
            line[key if line.get(key, value) == value else f"{key}_"] = value
        return line

    @contextmanager
    def unmuted(self) -> Iterator[None]:
        muted, self.muted = self.muted, set()
        try:
            yield
        finally:
            self.muted = muted

    def settle(self) -> Launch:
        """Wait for no process group any longer."""
        with self._lock:
            if not (self._withdrawn or self._current().settled):
                self._member.settle()
                self._write_held()
            return self._member.launch

    def withdraw(self) -> None:
        """If nothing has been written so far, nothing will be."""
        with self._lock:
            self._withdrawn = self._closed = not self._member.settled

    def close(self) -> None:
        with self._lock:
            self.settle()
            self._closed = True
            self._close_file()

    def _current(self) -> Membership:
        with self._lock:
            if not self._closed and self._member.follow_group():
                self._close_file()
                if self._start is not None:  # every rank's file tells how its attempt began
                    self._write(self._start)
                self._write_held()
            return self._member

    def _record(self, plugin: str | None, _: Any, level: str, entries: EventDict) -> NoReturn:
        if plugin not in self.muted and not self._withdrawn:
            fields = plain(entries)
            step = fields.pop("step") if "step" in fields else self._step()
            event = Event(str(fields.pop("event", "")), _now(), level, step, plugin, fields)
            self._add(event)
            for subscriber in self.subscribers:
                subscriber(event)
        raise structlog.DropEvent

    def _add(self, event: Event) -> None:
        with self._lock:
            if not self._current().settled:
                ends_step = event.plugin is None and event.name == "step"
                if event.level in QUIET_LEVELS and not ends_step and len(self._held) < _MAX_HELD:
                    self._held.append(event)
                    return
                self._member.settle()
                self._write_held()
            self._write(event)

    def _write_held(self) -> None:
        held, self._held = self._held, []
        for event in held:
            self._write(event)

    def _write(self, event: Event) -> None:
        launch, attempt = self._member.launch, self._member.attempt
        if event.plugin is None and event.name == "start":
            self._start = event
            event.fields["world_size"] = launch.world_size
            if launch.rank == 0:
                console.say(console.render_start(event.fields, attempt.run_dir, attempt.number))
        if event.level not in QUIET_LEVELS:
            console.say(console.render(self._head(event), event.fields, launch.world_size > 1))
        try:
            self._replace_if_gone(event)
            if self._lost:
                message = f"{self._lost} events could not be written"
                fields = {"count": self._lost, "message": message}
                self._append(Event("events_lost", _now(), "warning", event.step, None, fields))
                self._lost = 0
            self._append(event)
        except OSError as error:
            self._lost += 1
            if not self._warned:
                self._warned = True
                console.say(
                    f"warning: cannot write {events_path(attempt.run_dir, launch.rank)}: "
                    f"{error.strerror}. Training goes on; events are lost until the disk takes them"
                )

    def _replace_if_gone(self, event: Event) -> None:
        # Asking a network file system is slow, so a burst of plugins' records asks only once.
        is_record = event.plugin is not None and event.level in QUIET_LEVELS
        asked, self._in_burst = self._in_burst and is_record, is_record
        if asked or self._file is None or not self._file.is_gone():
            return
        self._member.rejoin()
        self._close_file()
        path = events_path(self._member.attempt.run_dir, self._member.launch.rank)
        message = f"{inline(str(path))} was deleted or moved; a new log begins there"
        if self._start is not None:
            self._append(self._start)
        self._write(
            Event("log_restarted", _now(), "warning", event.step, None, {"message": message})
        )

    def _append(self, event: Event) -> None:
        if self._file is None:
            run_dir = self._member.attempt.run_dir
            run_dir.mkdir(parents=True, exist_ok=True)
            self._file = LineFile(events_path(run_dir, self._member.launch.rank))
        self._file.append(_encode(self.line(event)))
        if self._closed:
            self._close_file()

    def _head(self, event: Event) -> dict[str, Any]:
        return {
            "event": event.name,
            "schema_version": SCHEMA_VERSION,
            "run_id": self._member.attempt.run_id,
            "attempt": self._member.attempt.number,
            "timestamp": event.timestamp,
            "level": event.level,
            "rank": self._member.launch.rank,
            "step": event.step,
            "plugin": event.plugin,
        }

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
