"""`opwatch run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import opwatch
from opwatch.cli import status
from opwatch.cli.options import Overrides
from opwatch.cli.script import Script, lead_path_for, print_traceback
from opwatch.events.console import say

if TYPE_CHECKING:
    from opwatch.config import RunConfig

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
    config: Annotated[str, typer.Option("--config", "-c", metavar="FILE", help="The YAML config.")],
    overrides: Overrides = None,
    as_module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT is a module, as for python -m.")
    ] = False,
) -> None:
    """Run a training script under the monitor. The script needs no change."""
    from opwatch.config import load_config

    lead_path_for(command[0], as_module)  # a plugin's file may be one that the script imports
    settings = select_gpus(load_config(config, overrides or ()))
    find = Script.from_module if as_module else Script.from_path
    try:
        script = find(command[0], command[1:])
        monitor = opwatch.Monitor(settings)
        with monitor:
            monitor.watch_loaders()
            script.execute()
            if monitor.state_dict()["step"] == 0:
                say(_NO_STEP)
    except opwatch.NonFiniteError:
        say(f"stopped by a finding; the events are in {monitor.run_dir}")
        sys.exit(status.FINDING)
    except opwatch.PluginError as error:  # a bug, so it needs its traceback
        print_traceback(error)
        sys.exit(status.SCRIPT_FAILED)
    except opwatch.OpwatchError:
        raise
    except (Exception, KeyboardInterrupt) as error:  # here, since typer would reword some
        print_traceback(error)
        sys.exit(_status_after(error))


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


def _status_after(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return status.INTERRUPTED
    if isinstance(error.__cause__, opwatch.NonFiniteError):  # a framework has wrapped it
        return status.FINDING
    return status.SCRIPT_FAILED
