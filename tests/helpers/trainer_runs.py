"""One small model, data set and config for the tests of every trainer."""

import re
from collections import deque

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import opwatch
from helpers.dump_support import rows
from helpers.support import ROOT, read_events

QUANTIZED = {
    "every_steps": 1,
    "rules": [{"select": "input:head", "bits": 4, "observer": "moving_average_abs_max"}],
}
DUMPED = {"fields": {"x": "batch:x"}}


class Net(nn.Module):
    """It takes no argument but its own. A first feature below -50 makes a NaN in `squash`."""

    class Squash(nn.Module):
        def forward(self, x):
            return (x + 50).log() - 4

    def __init__(self, dropout=0.2):
        super().__init__()
        torch.manual_seed(0)
        self.squash, self.body, self.head = self.Squash(), nn.Linear(4, 8), nn.Linear(8, 1)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, labels):
        hidden = self.dropout(self.body(40 * self.squash(x)))
        return {"loss": (self.head(hidden)[:, 0] - labels).square().mean()}


class Samples(Dataset):
    """Sample n has the id `doc-n`, and n / 8 as its last feature."""

    def __init__(self, count=16, bad=(), without=()):
        self.count, self.bad, self.without = count, bad, without

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        if n >= self.count:
            raise IndexError(n)
        x = torch.tensor([-99 if n in self.bad else n % 3, n % 5, -(n % 7), n / 8])
        sample = {"id": f"doc-{n}", "text": f"é {n}", "x": x, "labels": torch.tensor(n % 4 / 2)}
        return {key: value for key, value in sample.items() if key not in self.without}


class Averages:
    def __init__(self, config, context):
        self.loaded = None

    @opwatch.hookimpl
    def state_dict(self):
        return {"means": [np.mean([1, 2])]}

    @opwatch.hookimpl
    def load_state_dict(self, state):
        self.loaded = state


class Window(Averages):
    @opwatch.hookimpl
    def state_dict(self):
        return {"latest": deque([1])}


class Closure(Averages):
    @opwatch.hookimpl
    def state_dict(self):
        return {"rule": lambda: 1}


ODD_STATES = {"averages": {"use": Averages}, "window": {"use": Window}, "closure": {"use": Closure}}


def check_odd_states(resumed):
    assert resumed.plugin("averages").loaded == {"means": [1.5]}
    window, closure = [e["message"] for e in read_events("run", "state_not_saved")][:2]
    assert "state of window" in window and "collections.deque" in window
    assert "state of closure" in closure and "lambda" in closure
    [missing] = read_events("run", "state_missing")
    assert "no state of window, closure" in missing["message"]


def config(run_dir="run", **plugins):
    return {"run_dir": run_dir, "sample_id": "id", "plugins": plugins}


def steps(run_dir="run", attempt=0):
    return [e["step"] for e in read_events(run_dir, "step") if e["attempt"] == attempt]


def warnings(run_dir="run"):
    return [e["event"] for e in read_events(run_dir) if e["level"] == "warning"]


def dumped(run_dir="run", training=True):
    """Each step's samples by number, once each id is shown to be that of its values."""
    found = {}
    for row in rows(f"{run_dir}/dump"):
        if row["training"] == training:
            number = round(row["x"][-1] * 8)
            assert row["id"] == f"doc-{number}"
            found.setdefault(row["step"], []).append(number)
    return found


def observers(monitor):
    return monitor.state_dict()["plugins"]["fake_quant"]["states"].tolist()


def snippets(heading):
    """The Python blocks of a section of docs/trainers.md."""
    page = (ROOT / "docs/trainers.md").read_text(encoding="utf-8")
    section = page.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def is_detached():
    from torch.utils._python_dispatch import _get_current_dispatch_mode

    return nn.Module.__call__ is nn.Module._wrapped_call_impl and not _get_current_dispatch_mode()


def board(folder):
    """What TensorBoard would show: tag -> step -> number or text."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    shown = {t: {e.step: e.value for e in events.Scalars(t)} for t in events.Tags()["scalars"]}
    for tag in events.Tags()["tensors"]:
        texts = {e.step: e.tensor_proto.string_val[0].decode() for e in events.Tensors(tag)}
        shown[tag.removesuffix("/text_summary")] = texts
    return shown
