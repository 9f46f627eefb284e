"""`opwatch set`. The job trains on the test's thread, and the command runs on another."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pydantic import BaseModel
from torch import nn

import opwatch
from helpers.commands import cli  # noqa: F401
from helpers.gloo_ranks import run_ranks
from helpers.recorded_runs import line, write_run
from helpers.support import read_events
from helpers.webhooks import wait_for
from opwatch.changes import command, listener
from opwatch.changes.ballot import Answer, Ballot, Request

STATS = "plugins.tensor_stats"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(listener, "POLL_S", 0.01)
    monkeypatch.setattr(command, "POLL_S", 0.02)


class Mine:
    """Does on request what a plugin should not."""

    class Config(BaseModel):
        does: str = "nothing"
        on_rank: int = 0

    def __init__(self, config, context):
        self.does = config.does if context.rank == config.on_rank else "nothing"
        self.steps = 0

    @opwatch.hookimpl
    def on_start(self):
        if self.does == "fail_to_start":
            raise KeyError("early")

    @opwatch.hookimpl
    def on_step_begin(self, step):
        self.steps += 1
        if self.does == "skip":
            step.skip()
        if self.does == "fail":
            raise opwatch.ConfigError("late")

    @opwatch.hookimpl
    def state_dict(self):
        return {"steps": self.steps}

    @opwatch.hookimpl
    def load_state_dict(self, state):
        self.steps = state["steps"]


def ask(*overrides, timeout=60):
    """What the command prints, or else its error."""
    said = []
    try:
        command.change("run", list(overrides), timeout, said.append)
    except opwatch.OpwatchError as error:
        said.append(str(error))
    return "\n".join(said)


def small_run(wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()

    return model, optimizer, step


def during_training(commands, plugins=(), wrap=lambda model: model, **settings):
    """Trains until `commands` returns, and checks that training was as without a monitor."""
    model, optimizer, step = small_run(wrap)
    config, steps = {"run_dir": "run", "plugins": dict(plugins), **settings}, 0
    with ThreadPoolExecutor(1) as pool, opwatch.Monitor(config, model, optimizer) as monitor:
        done = pool.submit(commands)
        while not done.done():
            step()
            steps += 1
            time.sleep(0.02)
    done.result()
    plain, _, step = small_run(wrap)
    for _ in range(steps):
        step()
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    return monitor, steps


def recorded(name):
    with opwatch.load_run("run") as run:
        asked = "SELECT step FROM stats WHERE name = ? ORDER BY step"
        return [step for (step,) in run.sql(asked, [name]).fetchall()]


def changed_at():
    return [event["step"] for event in read_events("run", "config_changed")]


def test_a_plugin_is_added_changed_and_removed(cli):  # noqa: F811
    def commands():
        said = ask(f"{STATS}.select=[module:0]", f"{STATS}.format=parquet")
        assert said == f"tensor_stats is added from step {changed_at()[0]} on"
        assert "is changed" in ask(f"{STATS}.select=[module:0, grad:2]")
        assert "is removed" in ask(f"{STATS}=off")

    during_training(commands, {"nan_check": {"mode": "replay"}}, decide="late")
    added, changed, removed = changed_at()
    assert recorded("module:0") == list(range(added, removed))
    assert recorded("grad:2") == list(range(changed, removed))
    assert read_events("run", "config_changed")[1]["plugins"]["tensor_stats"]["format"] == "parquet"
    assert "plugins  nan_check, tensor_stats" in cli("report", "run")[1]


def test_a_check_that_only_warns_can_join_late():
    def commands():
        wait_for(lambda: len(read_events("run", "step")) > 5)
        assert ask("plugins.loop_check=", "plugins.spike_check=").count("is added") == 2
        assert "spike_check can change training" in ask("plugins.spike_check.action=skip")
        wait_for(lambda: len(read_events("run", "step")) > changed_at()[0] + 20)

    during_training(commands)
    assert read_events("run", "trained_parameters")
    assert [e for e in read_events("run") if e["level"] == "warning"] == []


def test_it_reaches_a_model_that_is_compiled_already():
    def commands():
        wait_for(lambda: len(read_events("run", "step")) > 1)
        assert "is added" in ask(f"{STATS}.select=[module:0]")

    _, steps = during_training(commands, wrap=lambda model: torch.compile(model, backend="eager"))
    assert recorded("module:0") == list(range(changed_at()[0], steps))
    assert [e for e in read_events("run") if e["level"] == "warning"] == []


REFUSED = {
    f"{STATS}.evry_steps=2": "did you mean 'every_steps'",
    f"{STATS}.every_steps=0": "greater than or equal to 1",
    f"{STATS}.select=[module:9]": "matches nothing",
    f"{STATS}.select=[": STATS,
    f"{STATS}=off": "there is no 'tensor_stats' to remove",
    "tensor_stats.every_steps=2": "write plugins.tensor_stats",
    "plugins.tensor_stat={}": "did you mean 'tensor_stats'",
    "plugins.MINE.use=tensor_stats": "would share a folder",
    "plugins=": "name a plugin",
    "plugins": "write KEY=VALUE",
    "decide=late": "only `plugins` can change",
    "plugins.new.use=intruder:Plugin": "loads no code",
    "plugins.mine.use=intruder:Plugin": "loads no code",
    "plugins={new: {use: 'intruder:Plugin'}}": "loads no code",
    "plugins.intruder:Plugin={}": "loads no code",
    "plugins.nan_check.action=warn": "nan_check can change training",
    "plugins.nan_check=off": "nan_check can change training",
    "plugins.more={use: nan_check}": "more can change training",
    "plugins.fake_quant.rules=[{select: 'param:*'}]": "fake_quant can change training",
    "plugins.balance={}": "balance can change training",
    "plugins.notify.url_env=NOT_SET_ANYWHERE": "set the variable NOT_SET_ANYWHERE",
    "plugins.mine.does=fail_to_start": "KeyError: 'early'",
}


def test_a_change_that_is_refused_leaves_the_job_as_it_was():
    Path("intruder.py").write_text("open('loaded', 'w')\nclass Plugin: ...")

    def commands():
        for override, why in REFUSED.items():  # The job does not rely on the command's checks.
            ballot = Ballot.open(Path("run"), 0, Request(overrides=[override], lead_s=1))
            assert why in wait_for(ballot.decision).refusal, override
        said = ask("plugins.mine=off", f"{STATS}.select=[module:9]")
        assert "matches nothing" in said and said.endswith("\nThe job is as it was.")
        ballots = len(Ballot.all(Path("run"), 0))
        assert "loads no code" in ask("plugins.new.use=intruder:Plugin")
        assert "did you mean" in ask(f"{STATS}.evry_steps=2")
        assert "up to 65,536 characters" in ask("plugins.mine.does=" + "x" * 70_000)
        assert len(Ballot.all(Path("run"), 0)) == ballots

    monitor, steps = during_training(commands, {"nan_check": {}, "mine": {"use": Mine}})
    assert (changed_at(), monitor.plugin("mine").steps) == ([], steps)
    assert not Path("loaded").exists()
    assert {event["event"] for event in read_events("run")} == {"start", "step", "end"}


@pytest.mark.parametrize(
    ("does", "why"), [("fail", "late"), ("skip", "cannot change its training")]
)
def test_a_change_that_fails_in_its_first_step_is_taken_back(does, why):
    def commands():
        said = ask(f"plugins.mine.does={does}")
        assert why in said
        assert said.endswith(f"The change is taken back from step {changed_at()[1]} on.")

    monitor, _ = during_training(commands, {"mine": {"use": Mine}})
    assert monitor.plugin("mine").does == "nothing"


def test_a_changed_plugin_keeps_its_state():
    monitor, steps = during_training(lambda: ask("plugins.mine.on_rank=1"), {"mine": {"use": Mine}})
    assert (len(changed_at()), monitor.plugin("mine").steps) == (1, steps)


def test_a_job_that_does_not_answer(cli):  # noqa: F811
    model, optimizer, step = small_run()
    with opwatch.Monitor({"run_dir": "run", "plugins": {}}, model, optimizer):
        status, _, err = cli("set", "run", f"{STATS}={{}}", "--timeout", 0.1)
        assert (status, "the job has not answered within 100 ms" in err) == (2, True)
        for _ in range(3):
            time.sleep(0.02)
            step()
    assert changed_at() == []
    assert "run is not running" in cli("set", "run", f"{STATS}={{}}")[2]
    write_run("other", [line("start")])
    assert cli("set", "other")[0] == cli("set", "missing", "a=b")[0] == 2


def test_only_the_first_decision_counts():
    Path("run").mkdir()
    late, timely = (Ballot.open(Path("run"), 0, Request(lead_s=1)) for _ in range(2))
    for ballot in late, timely:
        ballot.vote(0, Answer(step=7))
        ballot.count(2)
        assert (ballot.decision(), ballot.missing(2)) == (None, [1])
    assert late.decide(Answer()) == Answer()
    for ballot in late, timely:
        ballot.vote(1, Answer(step=9))
        ballot.count(2)
    assert (late.decision(), timely.decide(Answer())) == (Answer(), Answer(step=9))


def on_ranks(rank, world):
    from torch.distributed.fsdp import fully_shard

    listener.POLL_S = 0.01 + 0.3 * rank  # so that they see a ballot at different steps
    model, optimizer, step = small_run(fully_shard)
    plugins = {"nan_check": {"mode": "replay"}, "mine": {"use": Mine}}
    with opwatch.Monitor({"run_dir": "run", "plugins": plugins}, model, optimizer):
        done = torch.zeros(1)
        while not done:
            step()
            time.sleep(0.02)
            done += Path("done").exists()
            dist.all_reduce(done)


def test_all_ranks_take_it_up_at_the_same_step_or_none_does(monkeypatch):
    monkeypatch.setattr(command, "FIRST_LEAD_S", 0.01)  # too short, so the first ballots lapse
    said = []

    def commands():
        try:
            wait_for(lambda: Path("run/events-001.jsonl").exists() and read_events("run", "step"))
            said.append(ask("plugins.mine={use: tensor_stats, select: [module:9]}"))
            said.append(ask("plugins.mine.does=fail_to_start", "plugins.mine.on_rank=1"))
            # The ranks gather a sharded parameter together, so one that was early would hang.
            said.append(ask("plugins.dump.params=['0.weight']"))
            said.append(ask("plugins.dump=off"))
        finally:
            Path("done").touch()

    thread = threading.Thread(target=commands)
    thread.start()
    run_ranks(2, on_ranks)
    thread.join()
    assert "matches nothing" in said[0]
    assert said[1].startswith("rank 1: the plugin 'mine' failed in on_start")
    added, removed, *of_rank_1 = changed_at()
    assert of_rank_1 == [added, removed]
    with opwatch.load_run("run") as run:
        dumped = run.sql("SELECT step FROM params ORDER BY step").fetchall()
    assert dumped == [(step,) for step in range(added, removed)]
