"""Records what the default checks store: `python tests/formats/record_checks.py NEW_FOLDER`.

A folder that is committed is never recorded again, since later releases must open it as it is.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import opwatch

SAVED_BEFORE, STEPS, SAMPLES = 40, 44, 8
#: The second comes right after the checkpoint, so only the saved baselines can find it.
CORRUPT = 35 * SAMPLES + 2, 41 * SAMPLES + 5
CONFIG = {"run_dir": "run", "sample_id": "id", "plugins": {"spike_check": {}, "loop_check": {}}}


def data():
    numbers = torch.arange(STEPS * SAMPLES)
    x = torch.stack([(0.7 * numbers).sin(), (1.3 * numbers).cos()], dim=1)
    y = x.sum(dim=1) + 0.5 * (2.9 * numbers).sin()
    y[list(CORRUPT)] = 200
    return [{"id": ids, "x": x[ids], "y": y[ids]} for ids in numbers.split(SAMPLES)]


def train(batches, saved=None):
    """The bias is left out of the optimizer, for loop_check to find."""
    model = nn.Linear(2, 1)
    model.load_state_dict(
        saved["model"] if saved else {"weight": torch.ones(1, 2) / 2, "bias": torch.zeros(1)}
    )
    optimizer = torch.optim.SGD([model.weight], lr=0.002)
    monitor = opwatch.Monitor(CONFIG, model, optimizer)
    if saved:
        monitor.load_state_dict(saved["monitor"])
    with monitor:
        for batch in monitor.batches(batches):
            model.zero_grad()
            nn.functional.mse_loss(model(batch["x"]).squeeze(1), batch["y"]).backward()
            optimizer.step()
    return {"model": model.state_dict(), "monitor": monitor.state_dict()}


def main(target):
    from helpers.support import hide_folders

    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        torch.save(train(data()[:SAVED_BEFORE]), "checkpoint.pt")
        shutil.copytree("run", target / "run", ignore=shutil.ignore_patterns(".*"))
        shutil.copy("checkpoint.pt", target)
    hide_folders(target.rglob("*.json*"), scratch)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parent.parent))
    main(Path(sys.argv[1]).resolve())
