"""Runs training under `nan_check`, and gives what it found."""

import contextlib
import sys
import types
from pathlib import Path

import opwatch
from support import read_events

MODES = ["every_op", "replay"]


def checked(model=None, optimizer=None, *, config=None, **options):
    return opwatch.Monitor({"plugins": {"nan_check": options}, **(config or {})}, model, optimizer)


def logged(monitor):
    return read_events(monitor.run_dir, "nonfinite")


def finding_of(monitor, step, batches=range(4)):
    """What stops a loop that calls `step` with each batch, or None."""
    try:
        with monitor:
            for batch in monitor.batches(batches):
                step(batch)
    except opwatch.NonFiniteError as error:
        return error.finding
    return None


@contextlib.contextmanager
def case_on(device, function):
    """The case that `function` builds, with its tensors, autocast and scaler on `device`."""
    path = Path(function.__code__.co_filename)
    name = f"{path.stem}_{device.type}"
    module = sys.modules[name] = types.ModuleType(name)
    source = path.read_text(encoding="utf-8").replace('("cpu"', f'("{device.type}"')
    exec(compile(source, path, "exec"), vars(module))
    with device if device.type == "cuda" else contextlib.nullcontext():
        yield getattr(module, function.__name__)()
