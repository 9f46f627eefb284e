"""Real runs for the analysis to read, and logs in states that a run cannot be asked for."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import opwatch

STATS = {"select": ["module:*", "grad:*", "param:*", "param_grad:*"], "fingerprint": True}
DUMP = {"fields": {"x": "batch:x", "score": "module:."}}
HOSTILE = "</script><b>x</b><img src=x onerror=alert(1)>'\"\x1b[31m\n%{x}"


class Root(nn.Module):
    def forward(self, x):
        return (x.sum(1, keepdim=True) + 50).sqrt()


class Net(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.body = nn.ModuleDict({name: nn.Linear(4, 8), "act": nn.Tanh()})
        self.head = nn.Linear(8, 1)
        self.root = Root()

    def forward(self, x):
        hidden = x
        for layer in self.body.values():
            hidden = layer(hidden)
        return self.head(hidden) + self.root(x) / 7


def samples(count=24):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return [{"id": f"s{i}", "text": f"sample {i}", "x": x[i]} for i in range(count)]


def train(
    run_dir, plugins, data=None, *, lr=0.05, epochs=1, before=None, name="fc", bf16=False, **options
):
    """Batches of four. `before(step, model)` may tamper; `options` go to the monitor."""
    torch.manual_seed(0)
    model = Net(name)
    if torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    config = {"run_dir": str(run_dir), "sample_id": "id", "sample_content": "text"}
    loader = torch.utils.data.DataLoader((data or samples()) * epochs, batch_size=4)
    monitor = opwatch.Monitor(config | {"plugins": plugins}, model, optimizer, **options)
    with suppress(opwatch.NonFiniteError), monitor:
        for step, batch in enumerate(monitor.batches(loader)):
            if before:
                with torch.no_grad():
                    before(step, getattr(model, "module", model))
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=bf16):
                loss = model(batch["x"]).square().mean()
            loss.backward()
            optimizer.step()
    return Path(run_dir)


def line(event, step=0, rank=0, attempt=0, **fields):
    head = {
        "event": event,
        "schema_version": 1,
        "run_id": "r",
        "attempt": attempt,
        "timestamp": "2026-01-02T03:04:05.000000+00:00",
        "level": "info",
        "rank": rank,
        "step": step,
        "plugin": None,
    }
    return head | fields


def step_line(step, loss=1.0, **fields):
    return line("step", step, **{"duration_s": 0.1, "loss": loss, "skipped": False} | fields)


def record(step, tensor, size=1.0, **fields):
    values = {"min": -size, "max": size, "mean": 0, "std": size, "l2": size, "numel": 9}
    values |= {"num_nan": 0, "num_inf": 0, "histogram_start": int(size), "histogram": [9]}
    place = {"name": f"t{tensor}", "kind": "module", "position": tensor, "training": True}
    return line("tensor_stats", step, plugin="s", num_zero=0, **place | values | fields)


def write_run(run_dir, events):
    Path(run_dir).mkdir(exist_ok=True)
    for rank in {event["rank"] for event in events}:
        with Path(run_dir, f"events-{rank:03d}.jsonl").open("a") as file:
            file.writelines(json.dumps(event) + "\n" for event in events if event["rank"] == rank)
    return Path(run_dir)
