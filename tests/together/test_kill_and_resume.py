"""Five plugins in one job of two ranks, through bad batches, SIGKILL and a resume."""

import contextlib
import json
import os
import signal
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import opwatch
from helpers.commands import cli  # noqa: F401
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events

STEPS, WINDOW = 8, 2
SAVED_BEFORE, KILLED_IN = 3, 6
# Rank 1 loads five samples of each batch's six, so balance moves the last two to rank 0.
BATCH = 6
# The bad sample -> its step, and the rank that computes on it. Step 4 is run in both attempts.
FAULTS = {14: (1, 1), 59: (4, 0)}
VIEWS = {
    "steps": "step, rank, loss, skipped",
    "stats": "step, rank, position, name, call, fingerprint",
    "quant": "step, rank, name, scale, snr_db, calls",
    "balance": "step, rank, position, size_before, size_after, weight",
    "fields": "step, rank, batch, row, id, score, pull",
    "params": 'step, name, "values"',
}


def config(run_dir, mode, action="skip"):
    fields = {"score": "module:head", "pull": "grad:head"}
    rules = [
        {"select": "param:*.weight", "bits": 6, "axis": 0},
        {"select": "input:head", "observer": "moving_average_abs_max"},
    ]
    plugins = {
        "balance": {"accumulation": WINDOW, "timeout": 30},
        "fake_quant": {"rules": rules, "every_steps": 1, "export": True},
        "nan_check": {"mode": mode, "action": action},
        "dump": {"fields": fields, "params": ["head.*"], "flush_seconds": 0.01},
        "tensor_stats": {"select": ["module:*", "param:*", "param_grad:*"], "fingerprint": True},
    }
    return {"run_dir": run_dir, "sample_id": "id", "plugins": plugins}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.body(x.sqrt()))


def shard(rank, first_step):
    for first in range(first_step * WINDOW * BATCH, STEPS * WINDOW * BATCH, BATCH):
        ids = list(range(first + 1, first + BATCH)) if rank else [first]
        rows = [[i % 3, i % 5, i % 7, -1 if i in FAULTS else 1] for i in ids]
        yield {"id": ids, "x": torch.tensor(rows).float(), "y": torch.tensor(ids) % 2}


def dumped(run_dir, pattern="fields-*.parquet"):
    parts = sorted(Path(run_dir, "dump").glob(pattern))
    return [row for part in parts for row in pq.read_table(part).to_pylist()]


def die_once_the_dump_has_caught_up(run_dir):
    while not any(row["step"] == KILLED_IN - 1 for row in dumped(run_dir, "fields-001-*.parquet")):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def train(rank, device, settings, doomed=False, resumed=False):
    torch.manual_seed(0)
    net = Net().to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    model = nn.parallel.DistributedDataParallel(net)
    monitor = opwatch.Monitor(settings, model, optimizer)
    checkpoint, step = Path(f"checkpoint-{rank}.pt"), 0
    parts = {"net": net, "optimizer": optimizer, "monitor": monitor}
    generators = torch.cuda if device.type == "cuda" else torch
    if resumed:
        saved, step = torch.load(checkpoint), SAVED_BEFORE
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        generators.set_rng_state(saved["random"])
    with monitor:
        balance = monitor.plugin("balance")
        for batch in monitor.batches(shard(rank, step)):
            if doomed and (rank, step) == (1, KILLED_IN) and balance.ends_window:
                die_once_the_dump_has_caught_up(monitor.run_dir)
            with contextlib.nullcontext() if balance.ends_window else model.no_sync():
                with torch.autocast(device.type, torch.bfloat16):
                    logits = model(batch["x"].to(device))
                    loss = nn.functional.cross_entropy(logits, batch["y"].to(device))
                (loss * balance.loss_weight / WINDOW).backward()
            if balance.ends_window:
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if doomed and step == SAVED_BEFORE:
                    saved = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(saved | {"random": generators.get_rng_state()}, checkpoint)
    return nn.utils.parameters_to_vector(net.parameters()).tolist()


def first_launch(rank, world, device, mode):
    """A run that nothing interrupts, and then the one that loses a rank."""
    weights = train(rank, device, config("whole", mode))
    with pytest.raises((RuntimeError, opwatch.OpwatchError)):
        train(rank, device, config("broken", mode), doomed=True)
    return weights


def second_launch(rank, world, device, mode):
    return train(rank, device, config("broken", mode), resumed=True)


def stop_at_the_fault(rank, world, device):
    with pytest.raises(opwatch.NonFiniteError) as caught:
        train(rank, device, config("run", "replay", "raise"))
    return caught.value.finding


def assert_nothing_twice(run_dir):
    """Counts what is in the files, since the views would hide a repeat in an earlier attempt."""
    events = read_events(run_dir)
    fields = "attempt", "rank", "step", "event", "name", "call"
    keys = [(*map(e.get, fields), e["event"] == "balance" and e["position"]) for e in events]
    keys += [(row["attempt"], row["id"]) for row in dumped(run_dir)]
    keys += [(r["attempt"], r["step"], r["name"]) for r in dumped(run_dir, "_params/*.parquet")]
    assert [key for key, count in Counter(keys).items() if count > 1] == []
    calls = {e["call"] for e in events if e.get("kind") == "module"}
    assert calls == set(range(WINDOW))  # a second run of a step would count on


def views(run_dir):
    with opwatch.load_run(run_dir) as run:
        assert run.notices == []
        return {
            view: [repr(row) for row in run.sql(f"SELECT {of} FROM {view} ORDER BY ALL").fetchall()]
            for view, of in VIEWS.items()
        }


@pytest.mark.parametrize("mode", ["every_op", "replay"])
def test_a_killed_and_resumed_job_reads_like_one_that_ran_through(device, mode, cli):  # noqa: F811
    weights, _ = run_ranks(2, first_launch, device, mode, may_die=[1])
    assert torch.tensor(weights).isfinite().all()
    last = read_events("broken", "step")[-1]
    assert (last["rank"], last["step"]) == (1, KILLED_IN - 1)
    assert [event["rank"] for event in read_events("broken", "end")] == [0]

    assert run_ranks(2, second_launch, device, mode) == [weights, weights]

    for run_dir in "whole", "broken":
        assert_nothing_twice(run_dir)
    assert sorted(int(row["id"]) for row in dumped("whole")) == [*range(STEPS * WINDOW * BATCH)]
    whole, broken = views("whole"), views("broken")
    for view in VIEWS:
        assert whole[view] and broken[view] == whole[view], view
    exports = [Path(run, "fake_quant/quantized.safetensors") for run in ("whole", "broken")]
    assert exports[0].read_bytes() == exports[1].read_bytes()
    assert cli("diff", "whole", "broken")[0] == 0

    report = json.loads(cli("report", "broken", "--json", "--html", "report.html")[1])
    assert (report["status"], report["attempts"], report["ranks"]) == ("finished", [0, 1], [0, 1])
    assert [report["steps"][key] for key in ("count", "first", "last")] == [STEPS, 0, STEPS - 1]
    assert report["skipped_steps"] == [1, 4]
    assert report["warnings"] == []
    found = [
        (f["attempt"], f["op"], f["samples"], f["step"], f["rank"]) for f in report["findings"]
    ]
    assert found == [
        (attempt, "aten.sqrt", [str(bad)], *FAULTS[bad])
        for attempt, bad in [(0, 14), (0, 59), (1, 59)]
    ]
    assert report["first_failure"]["finding"]["samples"] == ["14"]
    assert len({event["run_id"] for event in read_events("broken")}) == 1


def test_a_step_that_the_loop_runs_again_is_recorded_once(device):
    for finding in run_ranks(2, stop_at_the_fault, device):
        assert (finding.op, list(finding.samples)) == ("aten.sqrt", [14])
        assert (finding.step, finding.rank) == FAULTS[14]
    assert_nothing_twice("run")
    assert sorted(int(row["id"]) for row in dumped("run")) == [*range(2 * WINDOW * BATCH)]
    assert len(read_events("run", "nonfinite")) == 1
