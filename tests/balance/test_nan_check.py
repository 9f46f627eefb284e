"""With nan_check: a bad sample is named where it went, and reruns and skips keep ranks in step."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events

# Rank 0 loads nothing in the last three positions, and borrows in the last: a short window.
SHARDS = [[[0], [6]], [[1, 2, 3, 4, 5], [7, 8, 9], [10, 11], [12, 13, 14, 15], [16]]]
WINDOWS = [range(0, 10), range(10, 16), range(16, 17)]
# The bad sample -> its step, and the rank that computes on it. 5 and 15 move, and 16 is lent.
FAULTS = {5: (0, 0), 12: (1, 1), 15: (1, 0), 16: (2, 1)}
CASES = list(itertools.product(["every_op", "replay"], FAULTS))


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(2, 2, dtype=torch.float64)

    def forward(self, x):
        return self.head(x.sqrt()).square()


def collate(ids, bad=None):
    rows = [[i / 10, -1 if i == bad else 1] for i in ids]
    return {"id": list(ids), "x": torch.tensor(rows, dtype=torch.float64)}


def weights_of(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole])


def train(rank, wrapper, action, mode, bad):
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(Root())
    else:
        model = fully_shard(Root(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False)
    plugins = {"balance": {"accumulation": 2, "timeout": 30}}
    plugins["nan_check"] = {"mode": mode, "action": action}
    config = {"run_dir": f"{mode}-{bad}", "sample_id": "id", "plugins": plugins}
    try:
        with opwatch.Monitor(config, model, optimizer) as monitor:
            balance = monitor.plugin("balance")
            for batch in monitor.batches(collate(ids, bad) for ids in SHARDS[rank]):
                syncs = balance.ends_window or wrapper != "ddp"
                with contextlib.nullcontext() if syncs else model.no_sync():
                    (model(batch["x"]).mean() * balance.loss_weight / 2).backward()
                if balance.ends_window:
                    optimizer.step()
                    optimizer.zero_grad()
    except opwatch.NonFiniteError as error:
        return error.finding
    return weights_of(model)


def train_all(rank, world, wrapper, action):
    return [train(rank, wrapper, action, *case) for case in CASES]


def single_process_without(bad):
    model = Root()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for window in WINDOWS:
        if bad not in window:
            optimizer.zero_grad()
            model(collate(window)["x"]).mean().backward()
            optimizer.step()
    return weights_of(model)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_every_rank_raises_for_the_sample_where_it_went(wrapper):
    for findings in run_ranks(2, train_all, wrapper, "raise"):
        found = [(f.op, list(f.samples), f.step, f.rank) for f in findings]
        assert found == [("aten.sqrt", [bad], *FAULTS[bad]) for _, bad in CASES]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_skip_drops_one_window_on_every_rank(wrapper):
    results = zip(*run_ranks(2, train_all, wrapper, "skip"), strict=True)
    for (mode, bad), by_rank in zip(CASES, results, strict=True):
        for weights in by_rank:
            torch.testing.assert_close(weights, single_process_without(bad), rtol=0, atol=1e-12)
        events = read_events(f"{mode}-{bad}")
        assert [e["step"] for e in events if e["event"] == "balance"] == [0, 0, 1, 1, 2]
        troubles = [(e["event"], e["step"], e["rank"]) for e in events if e["level"] != "info"]
        assert troubles == [("nonfinite", *FAULTS[bad])], (mode, bad)
