"""Attaches the plugins to a training run, and leaves nothing behind."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from opwatch import _torch
from opwatch.batches.batch import Layout
from opwatch.batches.feed import Batches
from opwatch.batches.loaders import watched_iter
from opwatch.bus.dispatch import Listener
from opwatch.config import RunConfig, load_config
from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import Optimizers
from opwatch.errors import ConfigError, OpwatchError, PluginError
from opwatch.events.writer import EventLog
from opwatch.gpu import facts
from opwatch.gpu.budget import Budget
from opwatch.hosting.context import Context
from opwatch.hosting.guard import Guard
from opwatch.steps.patches import Patches, replace
from opwatch.steps.tracker import Tracker
from opwatch.text import did_you_mean

STATE_VERSION = 1
T = TypeVar("T")
_attached: list[Monitor] = []


class Monitor:
    """Watches the training that runs inside its `with` block.

    `config` is the path of a YAML file, or a dict. `model` and `optimizer` may be lists, or be
    left out to have them discovered. `data_group` names the data-parallel ranks.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | RunConfig,
        model: nn.Module | Sequence[nn.Module] | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        start_step: int = 0,
        data_group: Any = None,
    ) -> None:
        self._config = settings = load_config(config)
        if type(start_step) is not int or start_step < 0:
            raise ConfigError(f"start_step must be a whole number from 0, not {start_step!r}")
        facts.check_selected(settings.device.selected_gpus)
        models = Models(_listed(model, nn.Module, "model"))
        optimizers = Optimizers(_listed(optimizer, Optimizer, "optimizer"), models)
        self._tracker: Tracker = Tracker(
            models,
            optimizers,
            Layout(settings.sample_id, settings.sample_content, settings.ragged),
            Budget(settings.device.memory_fraction, settings.device.memory_mb),
            EventLog(settings.run_dir, lambda: self._tracker.index),
            start_step,
            data_group,
        )
        self._undo: ExitStack | None = None
        self._contexts: dict[str, Context] = {}
        self._unlogged: list[tuple[PluginError, str]] = []  # failures from before the start
        self._make_plugins()

    @property
    def run_dir(self) -> Path:
        return self._tracker.events.run_dir

    def plugin(self, key: str) -> Any:
        """The plugin with that key in the config."""
        plugins, guard = self._tracker.host.plugins, self._tracker.host.guards.get(key)
        if key not in plugins and guard is not None and guard.failure is not None:
            raise PluginError(*guard.failure.args)
        if key not in plugins:
            raise ConfigError(f"the config names no plugin {key!r}{did_you_mean(key, plugins)}")
        return plugins[key]

    def batches(self, loader: Iterable[T], training: bool | None = None) -> Iterator[T]:
        """The items of `loader`, shown to the plugins. `training=False` marks an evaluation."""
        self._require_attached("batches")
        return Batches(self._tracker.feed, loader, training)

    def watch_loaders(self) -> None:
        """Send every DataLoader that is iterated from now on through `batches()`."""
        undo = self._require_attached("watch_loaders")
        replace(undo, DataLoader, "__iter__", watched_iter(self._tracker.feed))

    def state_dict(self) -> dict[str, Any]:
        """The next step's index and a copy of every plugin's state, to save with a checkpoint.

        A resumed run does not repeat the finished steps, so this waits for their records' files.
        """
        tracker = self._tracker
        updated = tracker.step is not None and bool(tracker.step._stepped)
        with tracker.bus.paused():
            if tracker.attached:
                with tracker.events.unmuted():  # a rewound step must not silence earlier ones
                    tracker.host.hook.on_checkpoint()
            plugins = tracker.host.state()
        return {"version": STATE_VERSION, "step": tracker.index + updated, "plugins": plugins}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned, before the `with` block or inside it."""
        tracker = self._tracker
        if not isinstance(state, Mapping) or not {"version", "step", "plugins"} <= state.keys():
            raise OpwatchError("load_state_dict needs what Monitor.state_dict() returned")
        if state["version"] > STATE_VERSION:
            raise OpwatchError(
                f"the monitor's state has version {state['version']}, and this opwatch reads up "
                f"to {STATE_VERSION}; upgrade it"
            )
        with tracker.bus.paused(), _torch.outside_inference():
            tracker.host.load_state(state["plugins"])
        tracker.go_to(int(state["step"]))
        disabled = [key for key, guard in tracker.host.guards.items() if guard.failure]
        for key in state["plugins"].keys() - {
            *tracker.host.functions("load_state_dict"),
            *disabled,
        }:
            known = key in tracker.host.plugins
            reason = "it has no load_state_dict hook" if known else "the config has no such plugin"
            tracker.warn_once("state_unused", f"the saved state of {key!r} is unused: {reason}")

    def __enter__(self) -> Self:
        if self._undo is not None:
            raise OpwatchError("a Monitor can be entered once; make a new one")
        if _attached:
            raise OpwatchError("another Monitor is already watching this process")
        tracker = self._tracker
        self._undo = ExitStack()
        with ExitStack() as undo:
            undo.callback(tracker.events.close)
            undo.enter_context(facts.tf32(self._config.device.tf32))
            Patches(tracker).install(undo)
            _attached.append(self)
            undo.callback(_attached.clear)
            undo.callback(tracker.detach)
            tracker.attach()
            tracker.log.info("start", config=self._config.resolved(), **facts.describe_run())
            self._undo = undo.pop_all()
        try:
            for failure, trace in self._unlogged:
                self._log_disabled(failure, trace)
            with tracker.bus.paused():
                tracker.host.hook.on_start()
            self._gather_requests()
            tracker.taps.check_names()
            tracker.plan()
        except BaseException as error:
            self._close(error)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._tracker.attached:  # in a forked child
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is None:
            try:
                self._tracker.finish()
            except BaseException as late:
                self._close(late)
                raise
        self._close(error)

    def _make_plugins(self) -> None:
        tracker, plugins = self._tracker, {}
        for key, entry in self._config.plugins.items():
            guard = Guard(key, entry.on_error == "disable", lambda: tracker.index, self._disable)
            tracker.host.guards[key] = guard
            context = self._contexts[key] = Context(guard, tracker)
            plugin = guard.call("__init__", entry.plugin_class, entry.options, context)
            if not guard.failure:
                plugins[key] = plugin
        tracker.host.register(plugins)

    def _gather_requests(self) -> None:
        tracker, host = self._tracker, self._tracker.host
        before_write = host.bare_functions("before_write")
        for key, on_op in host.bare_functions("on_op").items():
            context, guard = self._contexts[key], host.guards[key]
            tracker.listeners.append(
                Listener(on_op, before_write.get(key), context._views, context._ops_when, guard)
            )
        self._plan_records()

    def _plan_records(self) -> None:
        tracker = self._tracker
        deciding = [self._contexts[key] for key in tracker.host.functions("before_update")]
        tracker.records = bool(deciding)
        tracker.rewinds = any(context._rewinds for context in deciding)

    def _disable(self, failure: PluginError, trace: str) -> None:
        """On any thread, and maybe inside an op: the dispatch mode stays until the step ends."""
        tracker = self._tracker
        tracker.host.refresh()
        tracker.listeners = [each for each in tracker.listeners if each.enabled]
        tracker.bus.refresh()
        tracker.taps.remove(failure.plugin)
        self._plan_records()
        if self._undo is None:
            self._unlogged.append((failure, trace))
        else:
            self._log_disabled(failure, trace)

    def _log_disabled(self, failure: PluginError, trace: str) -> None:
        events = self._tracker.events
        events.muted.discard(failure.plugin)  # it may be in a step that runs again
        events.logger(failure.plugin).warning(
            "plugin_disabled",
            step=failure.step,
            hook=failure.hook,
            error=failure.args[-1],
            traceback=trace,
            message=f"{failure}. Training goes on without it",
        )

    def _close(self, error: BaseException | None) -> None:
        """Every plugin is closed and every hook removed, whichever of them raises."""
        tracker, undo = self._tracker, self._require_attached("close")
        with undo:
            undo.push(lambda kind, late, traceback: self._log_end(late or error))
            for key in reversed(tracker.host.plugins):
                undo.callback(tracker.host.close, key, error)
            undo.callback(tracker.feed.close)
            tracker.detach()

    def _log_end(self, error: BaseException | None) -> None:
        tracker = self._tracker
        text = None if error is None else f"{type(error).__name__}: {error}".partition("\n")[0]
        tracker.log.info("end", steps=tracker.steps_ended, error=text)

    def _require_attached(self, action: str) -> ExitStack:
        if self._undo is None or not self._tracker.attached:
            raise OpwatchError(f"{action}() works only inside `with Monitor(...) as monitor:`")
        return self._undo


def _listed(given: Any, kind: type[T], name: str) -> list[T]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise ConfigError(
                f"`{name}` must be a torch {kind.__name__} or a list of them, "
                f"not {type(item).__name__}"
            )
    return items


def _leave_to_parent() -> None:
    """A forked loader worker inherits the hooks, but not the run."""
    for monitor in _attached:
        monitor._tracker.detach()
    _attached.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
