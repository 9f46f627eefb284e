"""Which attempts are one run."""

import json
from pathlib import Path

import pytest
import torch

import opwatch
from helpers.recorded_runs import DUMP, STATS, line, samples, step_line, train, write_run

PARQUET = {"tensor_stats": STATS | {"format": "parquet"}, "dump": DUMP | {"params": ["head.*"]}}


def verdict(cli, run):
    return json.loads(cli("report", run, "--json")[1])


def test_a_fresh_start_is_a_run_of_its_own(cli, ask):
    data = samples()
    data[17]["x"] = data[17]["x"] - 100
    train("run", PARQUET | {"nan_check": {"action": "skip"}}, data)
    train("run", PARQUET, samples(8), lr=0.1)
    for view in "events", "steps", "stats", "fields", "params":
        assert ask("run", f"SELECT DISTINCT attempt FROM {view}") == [(1,)], view
        assert ask("run@0", f"SELECT DISTINCT attempt FROM {view}") == [(0,)], view
    new, old = verdict(cli, "run"), verdict(cli, "run@0")
    assert (new["steps"]["count"], new["first_failure"], new["findings"]) == (2, None, [])
    assert (old["steps"]["count"], old["first_failure"]["step"]) == (6, 4)
    assert new["notices"] == [
        "this is attempt 1; the folder holds 1 other run, which can be read as run@0"
    ]
    assert (cli("diff", "run@0", "run")[0], cli("diff", "run@1", "run")[0]) == (1, 0)
    with pytest.warns(UserWarning, match="run@1"), opwatch.load_run("run@0") as run:
        assert len(run.findings.fetchall()) == 1
    assert "run has no attempt 2; it has 0-1" in cli("report", "run@2")[2]


def test_a_folder_whose_name_ends_like_an_attempt(ask):
    write_run("run", [step_line(0)])
    write_run("run@0", [step_line(7)])
    assert ask("run@0", "SELECT step FROM steps") == [(7,)]


def test_state_that_is_loaded_inside_the_block_continues_the_run(cli):
    train("run", {})
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor({"run_dir": "run", "plugins": {}}, model, optimizer) as monitor:
        monitor.load_state_dict(monitor.state_dict() | {"step": 4})
        model(torch.ones(1)).backward()
        optimizer.step()
    assert verdict(cli, "run")["resumes"] == [{"attempt": 1, "step": 4}]


def test_a_launchers_restart_continues_the_run_from_step_0(cli, monkeypatch):
    train("run", {})
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    for restarts in "0", "1":
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
        train("run", {})
    found = verdict(cli, "run")
    assert (found["attempts"], found["other_runs"]) == ([1, 2], [0])


# Each attempt has its steps, and the minute in which the first one ends. A step takes a minute.
@pytest.mark.parametrize(
    ("attempts", "run", "others"),
    [
        ([(range(9), 0), (range(5, 12), 20), (range(10, 15), 40)], [0, 1, 2], []),
        ([(range(9), 0), (range(7), 20), (range(5, 8), 40)], [1, 2], [0]),
        ([(range(9), 0), (range(2), 20), (range(5, 8), 40)], [0, 2], [1]),
        ([(range(3), 0), (range(0), 20), (range(50, 52), 40)], [0, 2], [1]),
        ([(range(9), 0), (range(9), 2)], [1], [0]),
        ([(range(9), 0), (range(5, 9), 2)], [1], [0]),
        ([(range(9), 0), (range(5, 12), 20), (range(5, 12), 21)], [0, 2], [1]),
    ],
    ids=["resumed", "again", "false start", "no step", "at once", "overtaken", "forked"],
)
def test_which_attempt_continues_which(cli, attempts, run, others):
    events = []
    for attempt, (steps, minute) in enumerate(attempts):
        times = [f"2026-01-02T03:{minute + at:02d}:00+00:00" for at in range(len(steps) + 1)]
        events.append(line("start", attempt=attempt, timestamp=times[0]))
        events += [step_line(s, attempt=attempt, timestamp=times[s - steps[0]]) for s in steps]
    found = verdict(cli, write_run(Path("run"), events))
    assert (found["attempts"], found["other_runs"]) == (run, others)
