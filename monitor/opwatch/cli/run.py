"""`opwatch run`."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import opwatch
from opwatch.cli import status
from opwatch.cli.options import Overrides
from opwatch.cli.orders import Orders, select_gpus
from opwatch.cli.script import Script, lead_path_for, print_traceback
from opwatch.distributed.launch import Launch
from opwatch.errors import StoppedByCheck
from opwatch.events.console import say

if TYPE_CHECKING:
    from opwatch.events.writer import Event

_NO_STEP = (
    "warning: saw no training step. If the script trains in processes that it starts itself, "
    "start them with torch.multiprocessing.spawn or torchrun, or enter opwatch.Monitor in each"
)


def run(
    context: typer.Context,
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT", help="The script, then its own arguments."),
    ],
    config: Annotated[
        str | None,
        typer.Option("--config", "-c", metavar="FILE", help="A YAML config. Optional."),
    ] = None,
    overrides: Overrides = None,
    as_module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT is a module, as for python -m.")
    ] = False,
) -> None:
    """Run a training script under the monitor. The script needs no change."""
    from opwatch.config import load_config

    lead_path_for(command[0], as_module)  # a plugin's file may be one that the script imports
    inherited = Orders.inherited()
    orders = inherited or Orders(config, overrides or (), str(Path.cwd()))
    settings = None if inherited else select_gpus(load_config(config, orders.overrides))
    from opwatch.cli.workers import Workers  # with torch, so after the GPUs
    from opwatch.integrations._lending import watching

    find = Script.from_module if as_module else Script.from_path
    raised: list[object] = []
    monitor, process = None, os.getpid()
    try:
        # A launcher has put `--local_rank` before our own words, and meant it for the script.
        script = find(command[0], [*context.obj, *command[1:]])
        launch = orders.launch
        monitor = orders.monitor(Launch(launch)) if launch else opwatch.Monitor(settings)
        monitor._runtime.events.subscribers.append(partial(_note_raised, raised))
        with ExitStack() as watched:
            watched.enter_context(watching(monitor))
            workers = Workers(orders, monitor, watched.close)
            try:
                with workers.followed():
                    script.execute()
            finally:
                raised += [workers] * workers.raised
            has_step = monitor.state_dict()["step"] or monitor._runtime.machine.step is not None
            if not (has_step or raised or workers.trained):
                say(_NO_STEP)
    except StoppedByCheck as error:
        raised.append(error)
    except SystemExit as request:  # a framework such as Hydra has reported some error itself
        if not (raised or _follows_finding(request)):
            raise
        raised.append(request)
    except opwatch.PluginError as error:  # a bug, so it needs its traceback
        print_traceback(error)
        sys.exit(status.SCRIPT_FAILED)
    except opwatch.OpwatchError:
        raise
    except (Exception, KeyboardInterrupt) as error:  # here, since typer would reword some
        print_traceback(error)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(status.INTERRUPTED)
        sys.exit(status.FINDING if raised or _follows_finding(error) else status.SCRIPT_FAILED)
    finally:
        if monitor is not None and monitor._runtime.events.rank == 0 and os.getpid() == process:
            _say_verdict(monitor.run_dir)
    if raised:
        say(f"stopped by a finding; the events are in {monitor and monitor.run_dir}")
        sys.exit(status.FINDING)


def _say_verdict(run_dir: Path) -> None:
    from opwatch.analysis.report.closing import closing_words

    with suppress(opwatch.OpwatchError):  # a log that could not be written has had its warning
        say(closing_words(run_dir))


def _note_raised(raised: list[object], event: Event) -> None:
    if event.name in ("nonfinite", "problem") and event.fields.get("action") == "raise":
        raised.append(event)


def _follows_finding(error: BaseException) -> bool:
    """Only the finding's own rank logs it, so the others go by the error that was handled."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return any(isinstance(each, StoppedByCheck) for each in seen)
