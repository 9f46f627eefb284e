"""However the ranks are launched, they share one folder, run id and attempt."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from helpers.support import read_events
from opwatch.distributed import rounds
from opwatch.events.writer import EventLog

WORKER = """
import multiprocessing, os, sys
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp

import opwatch._torch  # once, and not in each forked worker
from opwatch.events.writer import EventLog


def start(run_dir):
    log = EventLog(run_dir and Path(run_dir), lambda: 0)
    log.logger(None).info("start")
    return log


def finish(log):
    log.logger(None).info("step")
    assert Path(log.run_dir, f"events-{log.rank:03d}.jsonl").exists()
    log.close()


def worker(rank, store, group_first=False, run_dir=None, peek=False):
    log = None if group_first else start(run_dir)
    early = log.run_dir if peek else None
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    log = log or start(run_dir)
    assert (log.rank, log.world_size) == (rank, 2)
    assert early in (None, log.run_dir)
    finish(log)
    dist.barrier()
    dist.destroy_process_group()


def alone(_, run_dir):
    finish(start(run_dir))


def spawn(folder, function, *arguments):
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    mp.start_processes(function, arguments, nprocs=2, start_method="fork")
    os.chdir("..")


def unrelated(rank, store):
    multiprocessing.parent_process = lambda: None  # as if started from a shell of its own
    worker(rank, store)


if sys.argv[1] == "spawn":
    stores = (str(Path(f"store{n}").absolute()) for n in range(99))
    for _ in range(2):
        spawn("first", worker, next(stores), True)
        spawn("first_named", worker, next(stores), True, "run")
        spawn("late", worker, next(stores), False, None, True)
        spawn("late_named", worker, next(stores), False, "run")
    spawn("alone", alone, None)
    spawn("alone_named", alone, "run")
    spawn("unrelated", unrelated, next(stores))
else:
    logs = [start(None), start("named")]
    for log in logs:
        assert log.rank == int(os.environ["RANK"])
        finish(log)
    # Rank 0 fails the first time, once rank 1 has written too.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.set(f"written{log.rank}", "yes")
    store.wait(["written1"])
    sys.exit(log.rank == 0 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


def attempts(run_dir):
    """For each attempt, the ranks that started it and made a step, checked for agreement."""
    events = read_events(run_dir)
    assert len({event["run_id"] for event in events}) == 1
    seen = {}
    for path in sorted(Path(run_dir).glob("events-*.jsonl")):
        rank = int(path.stem.removeprefix("events-"))
        assert path.read_text().count(f'"rank": {rank},') == len(path.read_text().splitlines())
    for event in events:
        seen.setdefault(event["attempt"], {}).setdefault(event["rank"], []).append(event["event"])
    assert all(names == ["start", "step"] for ranks in seen.values() for names in ranks.values())
    return {attempt: sorted(ranks) for attempt, ranks in seen.items()}


def launch(folder, *command):
    (folder / "worker.py").write_text(WORKER)
    done = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def spawned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spawned")
    launch(folder, "worker.py", "spawn")
    return folder


@pytest.mark.parametrize("group", ["first", "late"])
def test_spawned_workers(spawned, group):
    assert [attempts(run) for run in spawned.glob(f"{group}/runs/*")] == [{0: [0, 1]}] * 2
    assert attempts(spawned / f"{group}_named/run") == {0: [0, 1], 1: [0, 1]}


def test_workers_that_form_no_group_are_runs_of_their_own(spawned):
    assert [attempts(run) for run in spawned.glob("alone/runs/*")] == [{0: [0]}] * 2
    assert attempts(spawned / "alone_named/run") == {0: [0], 1: [0]}


def test_processes_that_could_not_know_of_their_group(spawned):
    runs = [run for run in spawned.glob("unrelated/runs/*") if read_events(run, "step")]
    assert [attempts(run) for run in runs] == [{0: [0, 1]}]


def test_torchrun_with_a_restart_and_no_process_group(tmp_path):
    options = ["--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    launch(tmp_path, "-m", "torch.distributed.run", *options, "worker.py", "torchrun")
    (default,) = tmp_path.glob("runs/*")
    assert attempts(default) == attempts("named") == {0: [0, 1], 1: [0, 1]}


def test_a_launcher_that_only_sets_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_PORT", "29500")
    for rank in (1, 0, 0, 1):  # the same command twice
        monkeypatch.setenv("RANK", str(rank))
        for run_dir in (None, Path("named")):
            log = EventLog(run_dir, lambda: 0)
            log.logger(None).info("start")
            log.logger(None).info("step")
            log.close()
    assert [attempts(run) for run in tmp_path.glob("runs/*")] == [{0: [0, 1]}] * 2
    assert attempts("named") == {0: [0, 1], 1: [0, 1]}
    assert len({read_events(run)[0]["run_id"] for run in tmp_path.glob("runs/*")}) == 2


ELASTIC_WORKER = """
import os, sys, time
from pathlib import Path

import torch.distributed

from opwatch.events.writer import EventLog

machine = sys.argv[1]
first = not Path(f"began-{machine}").exists()
for run_dir in None, Path("named"):
    log = EventLog(run_dir, lambda: 0)
    log.logger(None).info("start")
    log.logger(None).info("step")
Path(f"began-{machine}").touch()
while first:
    if machine == "b" and Path("began-a").exists():
        os._exit(1)
    time.sleep(0.05)
"""


def test_machines_whose_agents_count_restarts_differently(tmp_path):
    """The healthy machine's agent restarts its worker too, and does not count that."""
    (tmp_path / "worker.py").write_text(ELASTIC_WORKER)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    command += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    ]
    agents = [
        subprocess.Popen([*command, f"--rdzv-conf=is_host={int(name == 'a')}", "worker.py", name])
        for name in "ab"
    ]
    try:
        assert [agent.wait(240) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    (default,) = tmp_path.glob("runs/*")
    assert attempts(default) == attempts("named") == {0: [0, 1], 1: [0, 1]}


# Each round lists the processes that reach the monitor: rank, machine and the agent's count.
@pytest.mark.parametrize(
    "history",
    [
        [["0 a 0", "1 b 0"], ["0 a 0", "1 b 1"], ["1 b 1", "0 a 1"]],
        [["0 a 0", "1 b 0"], ["0 b 1", "1 a 0"]],
        [["0 a 0", "1 b 0"], ["2 c 0", "0 a 0", "1 b 0"]],
        [["0 a 0"], ["1 a 1", "0 a 1"]],
        [["0 a 0"], ["1 b 1", "0 a 0"]],
        [["0 a 0", "1 b 1"]],
    ],
    ids=["in turn", "ranks swap", "one joins", "early death", "early death alone", "none began"],
)
def test_rounds(history, monkeypatch):
    store = dist.HashStore()
    Path("logs").mkdir()
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "logs/error.json")
    for number, processes in enumerate(history):
        os.utime("logs", (time.time(), time.time()))
        for process in processes * 2:  # each enters two monitors
            rank, machine, restarts = process.split()
            monkeypatch.setattr(rounds, "_PROCESS", f"{number} {process}")
            monkeypatch.setenv("GROUP_RANK", machine)
            assert (
                rounds.find_round(store, int(rank), max(len(processes), 2), int(restarts)) == number
            )
