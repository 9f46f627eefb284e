"""Runs training under `nan_check`, and gives what it found."""

import contextlib
import sys
import types
from pathlib import Path

import torch
from torch import nn

import opwatch
from helpers.support import read_events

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


class Regressor(nn.Module):
    """Its output is the loss. A feature below -50 makes that NaN."""

    class Squash(nn.Module):
        def forward(self, x):
            return (x + 50).log() - 4  # the fault

    def __init__(self, norm=True):
        super().__init__()
        torch.manual_seed(0)
        self.squash = self.Squash()
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, 8), middle, nn.Dropout(0.2), nn.Tanh())
        self.head = nn.Linear(8, 1)

    def forward(self, x, y):
        return (self.head(self.body(self.squash(x))) - y).square().mean()


def poisoned_batches(device, *bad, count=6, first_id=0):
    """Ids start at ten times the batch's number. The second sample of each of `bad` is poisoned."""
    generator = torch.Generator().manual_seed(first_id)
    batches = []
    for number in range(count):
        x, y = torch.randn(3, 5, generator=generator).split([4, 1], dim=1)
        if number in bad:
            x[1, 2] = -99
        ids = torch.arange(3) + 10 * number + first_id
        batches.append({"id": ids, "x": x.contiguous().to(device), "y": y.contiguous().to(device)})
    return batches


def same_state(found, expected):
    """Asserts that lists of models, optimizers and tensors are equal to the bit."""

    def state(each):
        if isinstance(each, torch.optim.Optimizer):
            return each.state_dict()["state"]
        return each.state_dict() if isinstance(each, nn.Module) else each

    torch.testing.assert_close(list(map(state, found)), list(map(state, expected)), rtol=0, atol=0)
    return True
