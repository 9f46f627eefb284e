"""Records a sample of every stored format: `python tests/formats/record.py NEW_FOLDER`.

A folder that is committed is never recorded again, since later releases must open it as it is.
When a format changes, record a new folder beside it.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import opwatch

STEPS, SAMPLES, BAD = 4, 4, 5
FIELDS = {"x": "batch:x", "score": "module:head", "tokens": "batch:tokens"}
STATS = {"select": ["batch:x", "param_grad:head.weight"], "histogram": True, "fingerprint": True}
RULES = [
    {"select": "param:head.weight", "axis": 0},
    {"select": "input:head", "observer": "moving_average_abs_max"},
]
CONFIG = {
    "run_dir": "run",
    "sample_id": "id",
    "sample_content": "text",
    "plugins": {
        "balance": {},
        "nan_check": {"action": "skip", "bundle_mb": 0},
        "fake_quant": {"rules": RULES, "apply": False, "every_steps": 1, "export": True},
        "dump": {"fields": FIELDS, "params": ["head.weight"]},
        "text": {"use": "dump", "format": "text", "fields": FIELDS, "params": ["head.weight"]},
        "tensor_stats": STATS | {"format": "parquet"},
        "logged_stats": STATS | {"use": "tensor_stats", "format": "events"},
    },
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(2, 2, bias=False)

    def forward(self, x):
        return self.head(x.sqrt())


def features(number):
    return [number / 4, -1.0 if number == BAD else 1.0]


def collate(ids):
    return {
        "id": ids,
        "text": [f"sample\t{number} é" for number in ids],
        "x": torch.tensor([features(number) for number in ids]),
        "tokens": [torch.arange(1 + number % 3) for number in ids],
    }


def train(model, batches, state=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = opwatch.Monitor(CONFIG, model, optimizer)
    if state is not None:
        monitor.load_state_dict(state)
    with monitor:
        for batch in monitor.batches(map(collate, batches)):
            optimizer.zero_grad()
            (model(batch["x"]).square().mean() * monitor.plugin("balance").loss_weight).backward()
            optimizer.step()
    return monitor.state_dict()


def two_attempts(rank, world):
    """Rank 1 loads three samples of each step's four."""
    model, state = nn.parallel.DistributedDataParallel(Net()), None
    firsts = range(0, STEPS * SAMPLES, SAMPLES)
    batches = [[*range(first + 1, first + SAMPLES)] if rank else [first] for first in firsts]
    for half in batches[: STEPS // 2], batches[STEPS // 2 :]:
        state = train(model, half, state)
    if rank == 0:
        torch.save(state, "monitor.pt")


def main(target):
    from helpers.gloo_ranks import run_ranks
    from helpers.support import hide_folders

    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        run_ranks(2, two_attempts)
        shutil.copytree("run", target / "run", ignore=shutil.ignore_patterns(".*"))
        shutil.copy("monitor.pt", target)
    hide_folders(target.glob("run/*.jsonl"), scratch)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parent.parent))
    main(Path(sys.argv[1]).resolve())
