"""`opwatch run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import opwatch
from opwatch.cli import status
from opwatch.cli.options import Overrides
from opwatch.cli.script import Script, lead_path_for, print_traceback
from opwatch.events.console import say

if TYPE_CHECKING:
    from opwatch.config import RunConfig
    from opwatch.events.writer import Event

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NO_STEP = (
    "warning: saw no training step. If the script trains in processes that it starts itself, "
    "launch it with torchrun, or enter opwatch.Monitor in each of them"
)


def run(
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
    settings = select_gpus(load_config(config, overrides or ()))
    from opwatch.integrations._lending import lent_to_trainers  # with torch, so after the GPUs

    find = Script.from_module if as_module else Script.from_path
    raised: list[object] = []
    monitor, process = None, os.getpid()
    try:
        script = find(command[0], command[1:])
        monitor = opwatch.Monitor(settings)
        monitor._runtime.events.subscribers.append(partial(_note_raised, raised))
        with monitor, lent_to_trainers(monitor):
            monitor.watch_loaders()
            script.execute()
            if monitor.state_dict()["step"] == 0 and not raised:
                say(_NO_STEP)
    except (opwatch.NonFiniteError, opwatch.SpikeError) as error:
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


def select_gpus(config: RunConfig) -> RunConfig:
    """Hide all GPUs but the selected ones, which the script then sees as 0, 1, ..."""
    selected = config.device.selected_gpus
    if not selected:
        return config
    before = os.environ.get(_VISIBLE)
    # Before anything asks CUDA, which reads the variable only once.
    os.environ[_VISIBLE] = narrow_visible(before, selected)
    import torch

    from opwatch.gpu.facts import check_selected

    if torch.cuda.device_count() < len(selected):
        del os.environ[_VISIBLE]
        os.environ.update({} if before is None else {_VISIBLE: before})
        check_selected(selected)
    device = config.device.model_copy(update={"selected_gpus": tuple(range(len(selected)))})
    return config.model_copy(update={"device": device})


def narrow_visible(visible: str | None, selected: Sequence[int]) -> str:
    """Ids count among the GPUs that are visible, so a scheduler's choice is never widened."""
    if visible is None:
        return ",".join(map(str, selected))
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return ",".join(names[index] for index in selected if index < len(names))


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
    return any(isinstance(each, opwatch.NonFiniteError | opwatch.SpikeError) for each in seen)
