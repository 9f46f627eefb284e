"""`opwatch run` under launchers. scripts/engine_matrix.py tries more of them."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import opwatch
from helpers import launched
from helpers.checking import Regressor, poisoned_batches
from helpers.commands import cli  # noqa: F401
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events

SPAWNING = f"""{launched.TRAINING}
import multiprocessing, torch.multiprocessing as mp

def prepare(rank):
    pass

def by_itself(rank):
    import opwatch
    with opwatch.Monitor({{"run_dir": "own"}}):
        train(0, Net(3, 1))

def for_ever(rank):
    model = Net(3, 1)
    torch.nn.init.constant_(model.weight, float("nan"))
    train(0, model)

def fork(function, *arguments, count=2):
    mp.start_processes(function, arguments, count, start_method="fork")

if __name__ == "__main__":
    os.chdir("elsewhere")
    fork(prepare)
    other = multiprocessing.get_context("fork").Process(target=train, args=(0, Net(3, 1)))
    other.start(), other.join()
    mp.spawn(train_together, (f"file://{{os.getcwd()}}/store",), 2)
    shared = Net(3, 1).share_memory()
    fork(lambda rank: train(rank, shared, num_workers=1))
    fork(by_itself, count=1)
    with torch.no_grad():
        for x in DataLoader(samples(0), 2):
            shared.eval()(x)
    fork(for_ever, count=1)
"""


def test_spawned_workers_are_followed_into_one_folder(cli):  # noqa: F811
    Path("elsewhere").mkdir()
    status, output = launched.launch(SPAWNING, ["-m", *launched.RUN])
    assert status == 3 and "1 failure" in output, output
    folder = launched.assert_skipped_together(attempt=2)
    steps = [(e["attempt"], e["rank"]) for e in read_events(folder, "step")]
    assert sorted(steps) == [
        (attempt, rank) for attempt in (2, 3) for rank in (0, 1) for _ in range(4)
    ]
    assert {e["attempt"] for e in read_events(folder)} == {0, 2, 3, 5}
    assert len(read_events("elsewhere/own", "step")) == 4
    assert "holds 2 other runs" in cli("report", folder)[1]  # The parent's is none.


SPIKING = """
import torch

def train(rank):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(40):
        optimizer.zero_grad()
        (model(torch.ones(4, 3)) - (1000 if step == 35 else 5)).square().mean().backward()
        optimizer.step()

torch.multiprocessing.start_processes(train, start_method="fork")
"""


def test_a_spike_that_stops_a_worker_is_a_finding():
    config = "plugins: {spike_check: {action: raise}}"
    status, output = launched.launch(SPIKING, ["-m", *launched.RUN], config=config)
    assert status == 3 and "SpikeError" in output, output


def test_lightnings_own_ranks_are_followed(cli):  # noqa: F811
    folder = launched.by_lightning("ddp")
    assert "2 ranks" in cli("report", folder)[1]


def test_an_unchanged_trainer_script_under_zero_3_skips_a_bad_batch():
    launched.by_deepspeed()


def train_partly_watched(rank, world):
    """Rank 1 has no monitor, and then has one too."""
    model = torch.nn.parallel.DistributedDataParallel(Regressor())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(name, *bad, watched=rank == 0, **plugins):
        config = {"run_dir": name, "plugins": plugins}
        with opwatch.Monitor(config) if watched else contextlib.nullcontext():
            for batch in poisoned_batches("cpu", *bad, count=3):
                optimizer.zero_grad()
                model(batch["x"], batch["y"]).backward()
                optimizer.step()

    skipping = {"mode": "replay", "action": "skip"}
    with mock.patch("opwatch.distributed.attendance.PATIENCE_S", 0.2):
        train("statistics", tensor_stats={})
        train("healthy", nan_check=skipping)
    train("all", 1, watched=True, nan_check=skipping)
    dist.barrier()
    with mock.patch("opwatch.distributed.attendance.PATIENCE_S", 0.2):
        try:
            train("bad", 2, nan_check=skipping)
        except opwatch.OpwatchError as error:
            return str(error)


def test_ranks_without_a_monitor_are_named_and_training_goes_on(tmp_path):
    errors = run_ranks(2, in_folder, tmp_path, seconds=60)
    assert errors == ["cannot skip a step on all ranks: rank 1 has no monitor", None]
    [warning] = read_events("healthy", "ranks_unwatched")
    assert "rank 1 has no monitor" in warning["message"] and warning["step"] == 0
    assert len(read_events("healthy", "step")) == len(read_events("statistics", "step")) == 3
    assert not read_events("statistics", "ranks_unwatched")
    assert [e["skipped"] for e in read_events("all", "step")] == [False, True, False] * 2
    assert not read_events("all", "ranks_unwatched")


def in_folder(rank, world, folder):
    with contextlib.chdir(folder):
        return train_partly_watched(rank, world)
