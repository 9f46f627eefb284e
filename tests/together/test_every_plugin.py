"""Every plugin in one compiled job of two ranks, through all that can happen to a job."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import opwatch
from helpers.commands import cli  # noqa: F401
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events
from helpers.webhooks import webhook
from opwatch.cli import main
from opwatch.config.default import DEFAULT

STEPS, BATCH = 120, 16
SET_FROM, SAVED_BEFORE, KILLED_IN = 45, 100, 105
CORRUPT, NAN = 30 * BATCH + 3, 40 * BATCH + 5
NAN_AFTER_RESUMING = 110 * BATCH + 1


def config():
    plugins = DEFAULT["plugins"] | {
        "nan_check": {"mode": "replay", "action": "skip"},
        "balance": {"timeout": 60},
        "fake_quant": {"rules": [{"select": "param:*.weight", "axis": 0}], "export": True},
        "dump": {"fields": {"score": "module:head"}},
        "tensor_stats": {"select": ["module:body"]},
        "notify": {"format": "json", "min_interval_seconds": 0},
        "loggers": {"to": "tensorboard"},
    }
    return {"run_dir": "run", "sample_id": "id", "decide": "late", "plugins": plugins}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.GELU())
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.body(x.sqrt())).squeeze(-1)


def shard(rank, first_step):
    """Rank 1 loads ten samples of each step's sixteen."""
    random = torch.Generator().manual_seed(0)
    x = torch.rand(STEPS * BATCH, 4, generator=random)
    y = x.sum(1) + 0.3 * torch.randn(len(x), generator=random)
    y[CORRUPT], x[NAN], x[NAN_AFTER_RESUMING] = 300, -1, -1
    for first in range(first_step * BATCH, len(x), BATCH):
        ids = list(range(first, first + 10) if rank else range(first + 10, first + BATCH))
        yield {"id": ids, "x": x[ids], "y": y[ids]}


def turn_on_statistics():
    with pytest.raises(SystemExit) as stop:
        main(["set", "run", "plugins.weights.use=tensor_stats", "plugins.weights.select=[param:*]"])
    Path("set").write_text(str(stop.value.code))


def train(rank, world, device, variables, resumed=True):
    os.environ.update(variables)
    torch.manual_seed(0)
    net = Net().to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, fused=True)
    graphs = torch._dynamo.utils.counters["stats"]
    model = torch.compile(nn.parallel.DistributedDataParallel(net), backend="aot_eager")
    monitor = opwatch.Monitor(config(), model, optimizer)
    parts, first = {"net": net, "optimizer": optimizer, "monitor": monitor}, 0
    if resumed:
        saved, first = torch.load(f"checkpoint-{rank}.pt"), SAVED_BEFORE
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    with monitor:
        for step, batch in enumerate(monitor.batches(shard(rank, first)), first):
            loss = nn.functional.mse_loss(model(batch["x"].to(device)), batch["y"].to(device))
            (loss * monitor.plugin("balance").loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            if resumed:
                continue
            if (step, rank) == (SET_FROM, 0):
                threading.Thread(target=turn_on_statistics).start()
            if step >= SET_FROM and not Path("set").exists():
                time.sleep(0.5)
            if step + 1 == SAVED_BEFORE:
                saved = {name: part.state_dict() for name, part in parts.items()}
                torch.save(saved, f"checkpoint-{rank}.pt")
            if (step, rank) == (KILLED_IN, 1):
                os.kill(os.getpid(), signal.SIGKILL)
    return nn.utils.parameters_to_vector(net.parameters()).tolist(), graphs["unique_graphs"]


def lose_a_rank(rank, world, device, variables):
    with pytest.raises((RuntimeError, opwatch.OpwatchError)):
        train(rank, world, device, variables, resumed=False)


def test_a_bad_sample_a_nan_a_change_a_kill_and_a_resume(device, cli):  # noqa: F811
    with webhook() as server:
        run_ranks(2, lose_a_rank, device, server.variables, may_die=[1], seconds=250)
        (weights, graphs), (others, _) = run_ranks(2, train, device, server.variables, seconds=250)
    assert weights == others
    assert torch.tensor(weights).isfinite().all()
    assert graphs > 0

    report = json.loads(cli("report", "run", "--json", "--html", "report.html")[1])
    assert (report["status"], report["attempts"]) == ("finished", [0, 1])
    assert (report["steps"]["count"], report["skipped_steps"]) == (STEPS, [40, 110])
    assert [(each["op"], each["samples"]) for each in report["findings"]] == [
        ("aten.sqrt", [str(bad)]) for bad in (NAN, NAN_AFTER_RESUMING)
    ]
    assert [(each["kind"], each["step"], each["samples"]) for each in report["problems"]] == [
        ("bad_sample", 30, [str(CORRUPT)])
    ]
    # A restarted job has its own config again, without the plugin that was added.
    assert {each["event"] for each in report["warnings"]} == {
        "early_warning",
        "state_unused",
    }

    assert Path("set").read_text() == "0"
    (changed_at,) = {event["step"] for event in read_events("run", "config_changed")}
    with opwatch.load_run("run") as run:
        assert run.notices == []
        added = "SELECT min(step), count(DISTINCT rank) FROM stats WHERE name LIKE 'param:%'"
        assert run.sql(added).fetchall() == [(changed_at, 2)]
        for view in "samples", "fields":
            count = run.sql(f"SELECT count(*), count(DISTINCT id) FROM {view}").fetchall()
            assert count == [(STEPS * BATCH, STEPS * BATCH)], view

    alerts = [(a["type"], a["step"]) for body in server.bodies for a in body["alerts"]]
    assert {("problem", 30), ("finding", 40), ("finding", 110)} < set(alerts)
    assert sorted(kind for kind, _ in alerts) == ["crash", "finding", "finding", "problem"]
    assert list(Path("run/loggers").rglob("events.out.tfevents.*"))
    assert Path("run/fake_quant/quantized.safetensors").exists()
