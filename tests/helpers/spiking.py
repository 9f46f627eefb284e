"""Small runs for the tests of spike_check."""

import itertools
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import opwatch
from helpers.support import read_events

_runs = itertools.count()


def net(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(outputs=4):
    torch.manual_seed(0)
    return net(fc=nn.Linear(8, 32), act=nn.ReLU(), head=nn.Linear(32, outputs))


def data(steps, size=32, seed=1, device="cpu"):
    """Inputs `x`, a noisy linear target `y`, and its largest entry as `label`."""
    rule = torch.randn(8, 4, generator=torch.Generator().manual_seed(99)) / 8**0.5
    draw, batches = torch.Generator().manual_seed(seed), []
    for step in range(steps):
        x = torch.randn(size, 8, generator=draw)
        y = x @ rule + 0.2 * torch.randn(size, 4, generator=draw)
        tensors = {"x": x, "y": y, "label": y.argmax(1)}
        ids = [f"{seed}-{step}-{row}" for row in range(size)]
        batches.append({"id": ids} | {key: each.to(device) for key, each in tensors.items()})
    return batches


def squared_error(model, batch):
    return F.mse_loss(model(batch["x"]), batch["y"])


def monitor_for(model=None, optimizer=None, decide="now", beside=None, settings=None, **options):
    plugins = {**(beside or {}), "spike_check": options}
    config = {"run_dir": f"run-{next(_runs)}", "decide": decide, "plugins": plugins}
    return opwatch.Monitor(
        config | ({"sample_id": "id"} if settings is None else settings), model, optimizer
    )


def train(model, batches, loss_of=squared_error, optimizer=None, after_backward=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=True)
    with monitor_for(model, optimizer, **options) as monitor:
        for batch in monitor.batches(batches):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            if after_backward:
                after_backward()
            optimizer.step()
    return monitor


def problems(monitor):
    return read_events(monitor.run_dir, "problem")


def found(monitor):
    return [(each["kind"], each["step"]) for each in problems(monitor)]


def skipped(monitor):
    return [each["step"] for each in read_events(monitor.run_dir, "step") if each["skipped"]]


def stored(monitor):
    """The rows of the Parquet files, without the cost of a database."""
    import pyarrow.parquet as pq

    files = sorted(monitor.run_dir.glob("spike_check/samples-*.parquet"))
    return [row for path in files for row in pq.read_table(path).to_pylist()]
