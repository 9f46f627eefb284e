"""Attaches the plugins to a training run, and leaves nothing behind."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from traceback import format_exception
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import nn
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.batches.batch import Layout
from opwatch.bus.source import stopped_at
from opwatch.changes.listener import Listener
from opwatch.config import ConfigSource, PluginEntry, load_config
from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import Optimizers
from opwatch.drivers.feed import Batches
from opwatch.drivers.patches import Patches
from opwatch.engines.deepspeed import basic_optimizer
from opwatch.errors import ConfigError, DroppedElsewhere, OpwatchError, PluginError, Unsupported
from opwatch.events.writer import EventLog
from opwatch.gpu import facts
from opwatch.gpu.budget import Budget
from opwatch.hosting.context import Context, Resources
from opwatch.hosting.guard import Guard
from opwatch.runtime import Runtime
from opwatch.termination import Termination
from opwatch.text import did_you_mean

STATE_VERSION = 1
_TERMINATED = "SIGTERM"
T = TypeVar("T")
_attached: list[Monitor] = []
_giving_way: list[Callable[[], None]] = []


class Monitor:
    """Watches the training that runs inside its `with` block.

    `config` is the path of a YAML file, a dict, or None for the default. `model` and `optimizer`
    are each one or a list; if left out, they are discovered. `start_step` is the first step's
    number. `data_group` is the process group of the data-parallel ranks, by default all ranks.
    """

    def __init__(
        self,
        config: ConfigSource = None,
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
        self._undo: ExitStack | None = None
        self._unlogged: list[Callable[[], None]] = []  # what happened before the start
        models = Models(_listed(model, nn.Module, "model"), self._refuse)
        optimizers = Optimizers(_listed(optimizer, Optimizer, "optimizer"), models)
        layout = Layout(settings.sample_id, settings.sample_content, settings.ragged)
        budget = Budget(settings.device.memory_fraction, settings.device.memory_mb)
        events = EventLog(settings.run_dir, self._step_index)
        runtime = Runtime(
            models,
            optimizers,
            layout,
            budget,
            events,
            start_step,
            data_group,
            settings.decide == "late",
        )
        self._runtime: Runtime = runtime
        self._patches: Patches | None = None
        self._termination = Termination(
            runtime.bus.suspended, self._hear_sigterm, partial(self._log_end, _TERMINATED)
        )
        self._ending, self._has_ended = threading.RLock(), False
        self._resources = Resources(
            events,
            layout,
            models,
            optimizers,
            runtime.machine,
            runtime.current,
            budget,
            data_group,
            runtime.rerunner,
            runtime.relays,
            settings.decide == "late",
            runtime.agreement,
            lambda: runtime.driver.accumulation,
        )
        self._changes = Listener(runtime, settings, partial(self._add, guest=True))
        runtime.before_planning = self._changes.between_steps
        for entry in settings.plugins.values():
            self._add(entry)
        runtime.host.replan()

    @property
    def run_dir(self) -> Path:
        """The run folder."""
        return self._runtime.events.run_dir

    def plugin(self, key: str) -> Any:
        """The plugin with that key in the config."""
        plugins, failures = self._runtime.host.instances, self._runtime.host.failures
        if key not in plugins and key in failures:
            raise PluginError(*failures[key].args)
        if key not in plugins:
            raise ConfigError(f"the config names no plugin {key!r}{did_you_mean(key, plugins)}")
        return plugins[key]

    def batches(self, loader: Iterable[T], training: bool | None = None) -> Iterator[T]:
        """Show `loader`'s batches to the plugins. `training=False` marks an evaluation."""
        self._require_attached("batches")
        return Batches(self._runtime.feed, loader, training)

    def watch_loaders(self) -> None:
        """Send every DataLoader that is iterated from now on through `batches()`."""
        self._require_attached("watch_loaders").watch_loaders()

    def state_dict(self) -> dict[str, Any]:
        """Return the next step's index and every plugin's state, to save with a checkpoint.

        It waits until the finished steps' records are in their files. Any thread may call it. The
        format is version 1.
        """
        runtime, machine = self._runtime, self._runtime.machine
        trains = runtime.bus.calls.on_training_thread() or _torch.current_node() is not None
        with runtime.bus.suspended() if trains else runtime.bus.suspended.exclusive():
            step = machine.index + (machine.step is not None and bool(machine.step.updated))
            runtime.write_out()
            return {"version": STATE_VERSION, "step": step, "plugins": runtime.host.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned, before the `with` block or inside it."""
        runtime, host = self._runtime, self._runtime.host
        if not isinstance(state, Mapping) or not {"version", "step", "plugins"} <= state.keys():
            raise OpwatchError("load_state_dict needs what Monitor.state_dict() returned")
        if state["version"] > STATE_VERSION:
            raise OpwatchError(
                f"the monitor's state has version {state['version']}, and this opwatch reads up "
                f"to {STATE_VERSION}; upgrade it"
            )
        with runtime.bus.suspended(), _torch.outside_inference():
            host.load_state(state["plugins"])
            runtime.go_to(int(state["step"]))
        loading = {guard.key for guard, _ in host.having("load_state_dict")}
        for key in state["plugins"].keys() - loading - host.failures.keys():
            known = key in host.instances
            reason = "it has no load_state_dict hook" if known else "the config has no such plugin"
            runtime.warn_once("state_unused", f"the saved state of {key!r} is unused: {reason}")

    def __enter__(self) -> Self:
        if self._undo is not None:
            raise OpwatchError("a Monitor can be entered once; make a new one")
        if is_taken():
            raise OpwatchError("another Monitor is already watching this process")
        runtime = self._runtime
        self._undo = ExitStack()
        with ExitStack() as undo:
            undo.callback(runtime.events.close)
            undo.enter_context(facts.tf32(self._config.device.tf32))
            self._patches = runtime.attach(undo)
            _attached.append(self)
            undo.callback(_attached.clear)
            runtime.log.info("start", config=self._config.resolved(), **facts.describe_run())
            self._termination.install()
            undo.callback(self._termination.remove)
            self._undo = undo.pop_all()
        try:
            for log in self._unlogged:
                log()
            with runtime.bus.suspended():
                runtime.start()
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
        if not self._runtime.attached:  # in a forked child
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        try:
            with self._runtime.bus.suspended():
                if error is None:
                    self._runtime.finish()
                else:
                    self._runtime.fail(error)
        except BaseException as late:
            self._close(late)
            raise
        self._close(error)

    def _add(self, entry: PluginEntry, guest: bool = False) -> Guard:
        def disable(failure: PluginError, error: Exception) -> None:
            # A guest that fails before it is swapped in is only refused.
            if host.guards.get(entry.key) is guard:
                self._disable(failure, error)

        host = self._runtime.host
        guard = Guard(entry.key, entry.on_error == "disable", self._step_index, disable, guest)
        context = Context(guard, host, self._resources)
        host.add(guard, partial(entry.plugin_class, entry.options, context))
        return guard

    def _step_index(self) -> int:
        return self._runtime.machine.index

    def _once_started(self, action: Callable[[], None]) -> None:
        if self._undo is None:
            self._unlogged.append(action)
        else:
            action()

    def _refuse(self, what: str) -> None:
        """Stop the run, unless it may do without every one of its plugins."""
        error = Unsupported(f"opwatch does not support {what}")
        if {entry.on_error for entry in self._config.plugins.values()} != {"disable"}:
            raise error
        self._once_started(lambda: self._runtime.host.disable_all(error))

    def _disable(self, failure: PluginError, error: Exception) -> None:
        """On any thread, and maybe inside an op: the dispatch mode stays until the step ends."""
        self._runtime.host.note_failure()
        self._runtime.bus.drop_disabled()
        self._once_started(partial(self._log_disabled, failure, error))

    def _log_disabled(self, failure: PluginError, error: Exception) -> None:
        """One cause gets one warning, however many plugins and ranks it touches."""
        runtime = self._runtime
        runtime.quorum.announce_failures()
        if isinstance(error, Unsupported):
            message = f"{error}. Training goes on without the checks that this rules out"
            runtime.warn_once("unsupported", message)
        runtime.events.muted.discard(failure.plugin)  # it may be in a step that runs again
        log = runtime.events.logger(failure.plugin).bind(
            step=failure.step,
            hook=failure.hook,
            error=failure.args[-1],
            traceback="".join(format_exception(error)),
            message=f"{failure}. Training goes on without it",
        )
        if isinstance(error, Unsupported | DroppedElsewhere):
            log.info("plugin_disabled")
        else:
            log.warning("plugin_disabled")

    def _close(self, error: BaseException | None) -> None:
        """Every plugin is closed and every hook removed, whichever of them raises."""
        runtime, undo = self._runtime, self._undo
        assert undo is not None
        with runtime.bus.suspended(), undo:
            undo.push(lambda kind, late, traceback: self._log_exit(late or error))
            for key in reversed(runtime.host.instances):
                undo.callback(runtime.host.close, key, error)
            undo.callback(self._changes.close)
            undo.callback(runtime.feed.close)
            runtime.detach()

    def _hear_sigterm(self) -> None:
        if self._runtime.attached:
            self._runtime.warn_once("sigterm", "got SIGTERM; writing out what is buffered")
            self._runtime.write_out()

    def _log_exit(self, error: BaseException | None) -> None:
        words = None if error is None else f"{type(error).__name__}: {error}".partition("\n")[0]
        if isinstance(error, SystemExit) and self._termination.has_come:
            words = _TERMINATED  # the script's handler has left, and nothing has failed
        self._log_end(words, error)

    def _log_end(self, words: str | None, error: BaseException | None = None) -> None:
        with self._ending:  # SIGTERM logs it from another thread
            if not self._has_ended:
                self._has_ended = True
                source = stopped_at(error) if words else None
                steps = self._runtime.machine.steps_ended
                self._runtime.log.info("end", steps=steps, error=words, source=source)

    def _require_attached(self, action: str) -> Patches:
        if self._patches is None or not self._runtime.attached:
            raise OpwatchError(f"{action}() works only inside `with Monitor(...) as monitor:`")
        return self._patches


@contextmanager
def giving_way(leave: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, a monitor that the script wants to enter takes the place of the running one."""
    _giving_way.append(leave)
    try:
        yield
    finally:
        _giving_way.clear()


def is_taken() -> bool:
    """Whether a monitor watches this process, and will not give way to another."""
    if _giving_way:
        _giving_way.pop()()
    return bool(_attached)


def _listed(given: Any, kind: type[T], name: str) -> list[T]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    items = items if kind is nn.Module else list(map(basic_optimizer, items))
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
        monitor._runtime.detach()
    _attached.clear()
    _giving_way.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
