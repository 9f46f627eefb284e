"""Calls `on_event`."""

from __future__ import annotations

from contextvars import ContextVar

from opwatch.errors import PluginError
from opwatch.events.writer import Event, EventLog
from opwatch.hosting.guard import Guard
from opwatch.hosting.host import Host

# The plugins whose `on_event` is running on this thread.
_inside: ContextVar[tuple[Guard, ...]] = ContextVar("inside", default=())


class EventHook:
    """What a plugin logs from the hook goes only to the others, or the calls would never end."""

    def __init__(self, host: Host, events: EventLog) -> None:
        self._host, self._events = host, events
        self._broken: set[str] = set()  # lest a second failure, at `end`, hide the first

    def __call__(self, event: Event) -> None:
        for guard, function in self._host.plan.hooks["on_event"]:
            if guard.failure or guard.key in self._broken or guard in (inside := _inside.get()):
                continue
            outer = _inside.set((*inside, guard))
            try:
                guard.call("on_event", function, self._events.line(event))
            except PluginError as error:
                self._broken.add(error.plugin)
                raise
            finally:
                _inside.reset(outer)
