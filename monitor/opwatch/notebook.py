"""`opwatch.start` and `opwatch.stop`, for code that no `with` block can enclose."""

from __future__ import annotations

import atexit
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from opwatch.analysis.run import Run, load_run
from opwatch.config import ConfigSource
from opwatch.errors import OpwatchError, StoppedByCheck
from opwatch.integrations._lending import watching
from opwatch.monitor import Monitor

_started: list[tuple[Monitor, ExitStack]] = []


def start(config: ConfigSource = None) -> Monitor:
    """Watch all training in this thread, as `opwatch run` does, until `stop()`.

    Calling it again ends the earlier run and begins a new one.
    """
    monitor = Monitor(config)  # first, so that a mistake in the config ends nothing
    _end()
    with ExitStack() as undo:
        undo.enter_context(watching(monitor))
        atexit.register(_end)
        undo.callback(atexit.unregister, _end)
        if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
            shell.events.register("post_run_cell", after_cell := partial(_after_cell, monitor))
            undo.callback(shell.events.unregister, "post_run_cell", after_cell)
        _started.append((monitor, undo.pop_all()))
    return monitor


def stop() -> Run:
    """End what `start()` began. A notebook shows the result as the run's report."""
    if not _started:
        raise OpwatchError("there is nothing to stop; opwatch.start() begins a run")
    run_dir = _started[0][0].run_dir
    _end()
    return load_run(run_dir)


def _end() -> None:
    if _started:
        _, undo = _started.pop()
        undo.close()


def _after_cell(monitor: Monitor, result: Any) -> None:
    """A cell's last step and its error are explained under that cell, and not under a later one."""
    runtime = monitor._runtime
    with runtime.bus.suspended():
        try:
            if result is None or result.error_in_exec is None:
                runtime.catch_up()
            else:
                runtime.fail(result.error_in_exec)
        except StoppedByCheck:
            pass  # it is logged and shown, and the cell has no more training to stop
