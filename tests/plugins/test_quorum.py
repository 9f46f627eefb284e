"""A plugin that agrees with its peers, and fails on one rank alone."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.probes import learn, small_run
from helpers.support import read_events
from opwatch import hookimpl

#: Where rank 1 fails, and in which step.
FAILURES = [
    ("__init__", 0),
    ("before its flag", 0),
    ("before its flag", 3),
    ("after its flag", 3),
    ("before it shares", 3),
    ("before it skips", 3),
    ("at the end", 2),
    ("at the end", 4),
]


def agreeing(rank, failure):
    class Agrees:
        def __init__(self, config, context):
            self.context = context
            self.reach("__init__")

        def reach(self, place):
            if rank == 1 and (place, self.context.step) == failure:
                raise KeyError(place)

        @hookimpl
        def before_update(self, step):
            self.reach("before its flag")
            step.check(step.index == 3, lambda raised: self.decide(step, raised))
            self.reach("after its flag")

        def decide(self, step, raised):
            if raised:
                self.reach("before it shares")
                assert step.gather(rank) == [0, 1]
                self.reach("before it skips")
                step.skip()

        @hookimpl
        def on_step_end(self, step):
            self.reach("at the end")
            if step.index == 4:
                step.check(False, lambda raised: None)

    return Agrees


def train(rank, failure, decide):
    model, optimizer = small_run()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model = nn.parallel.DistributedDataParallel(model)
    plugins = {
        "mine": {"use": agreeing(rank, failure), "on_error": "disable"},
        "nan_check": {"mode": "replay", "action": "skip", "on_error": "disable"},
    }
    data = torch.full((8, 2, 4), float(rank))
    data[6, 0, 0] = float("nan") if rank else 0
    with opwatch.Monitor({"decide": decide, "plugins": plugins}, model, optimizer) as monitor:
        for x in monitor.batches(data, training=True):
            learn(model, optimizer, x)
    dist.barrier()
    events = read_events(monitor.run_dir)
    return {
        "disabled": {e["rank"]: e["level"] for e in events if e["event"] == "plugin_disabled"},
        "skipped": sorted(e["step"] for e in events if e["event"] == "step" and e["skipped"]),
        "weights": model.module.head.weight.tolist(),
    }


def train_all(rank, world):
    return [train(rank, each, decide) for each in [None, *FAILURES] for decide in ("now", "late")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("quorum"))
        first, second = run_ranks(2, train_all, seconds=100)
    assert first == second
    return first


def test_without_a_failure_it_acts_on_all_ranks(outcomes):
    for outcome in outcomes[:2]:
        assert (outcome["disabled"], outcome["skipped"]) == ({}, [3, 3, 6, 6])


@pytest.mark.parametrize("failure", FAILURES, ids=str)
def test_all_ranks_drop_it_with_one_warning_and_keep_the_others(outcomes, failure):
    at = 2 + 2 * FAILURES.index(failure)
    for outcome in outcomes[at : at + 2]:
        assert outcome["disabled"] == {0: "info", 1: "warning"}
        assert outcome["skipped"] == ([3, 3, 6, 6] if failure[1] == 4 else [6, 6])
