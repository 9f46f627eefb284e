import json
import runpy
from pathlib import Path

import pytest
import torch

import opwatch
from helpers.recorded_runs import HOSTILE, line, samples, step_line, train, write_run
from helpers.support import ROOT


@pytest.fixture
def verdict(cli):
    def verdict(run_dir):
        status, out, err = cli("report", run_dir, "--json")
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return verdict


def test_the_verdict_on_a_failed_run(verdict, cli, failed_run):
    found = verdict(failed_run)
    failure = found["first_failure"]
    assert (found["status"], found["world_size"], found["steps"]["count"]) == ("failed", 2, 8)
    assert found["versions"]["torch"] == torch.__version__
    assert (failure["type"], failure["step"], failure["rank"]) == ("finding", 8, 1)
    assert (failure["finding"]["op"], failure["finding"]["module"]) == ("aten.sqrt", "root")
    assert failure["finding"]["samples"] == [f"={HOSTILE}"]
    (spike,) = [warning for warning in found["warnings"] if warning["kind"] == "loss_spike"]
    assert (spike["step"], spike["ranks"], spike["before_failure"]) == (6, [0, 1], True)
    assert found["quantization"][0]["name"] == "param:head.weight"
    out = cli("report", failed_run)[1]
    assert "First failure, at step 8 on rank 1: NaN born in aten.sqrt (forward)" in out
    assert "the loss jumped" in out and "  stopped" not in out
    assert all(map(str.isprintable, out.splitlines()))


def test_a_healthy_run(verdict, cli):
    found = verdict(train("run", {"nan_check": {}}))
    assert (found["status"], found["first_failure"], found["warnings"]) == ("finished", None, [])
    assert cli("report", "run")[1].endswith("No failure is on record.\n")


def test_skipped_steps(verdict, cli):
    data = samples()
    for index in 4, 9, 17:
        data[index]["x"] = data[index]["x"] - 100
    found = verdict(train("run", {"nan_check": {"action": "skip"}}, data))
    assert (found["status"], found["skipped_steps"]) == ("finished", [1, 2, 4])
    assert (found["first_failure"]["type"], found["first_failure"]["step"]) == ("finding", 1)
    assert "3 steps: 1-2, 4" in cli("report", "run")[1]


class Brittle:
    def __init__(self, config, context):
        pass

    @opwatch.hookimpl
    def on_step_end(self, step):
        assert step.index < 4


def test_a_skip_does_not_hide_the_warnings_after_it(cli):
    data = samples()
    data[4]["x"] = data[4]["x"] - 100
    plugins = {"nan_check": {"action": "skip"}, "mine": {"use": Brittle, "on_error": "disable"}}
    out = cli("report", train("run", plugins, data))[1]
    assert "Warnings after it\n  step 4  the plugin 'mine' failed in on_step_end" in out


def test_samples_are_placed_in_their_batch_of_the_step(cli):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"run_dir": "run", "plugins": {"nan_check": {"action": "skip"}}}
    with opwatch.Monitor(config, model, optimizer) as monitor:
        for x in monitor.batches([torch.ones(2, 1), torch.tensor([[torch.nan], [1.0]])]):
            model(x).sum().backward()
        optimizer.step()
    assert "  samples  row 0 of batch 1 of the step\n" in cli("report", "run")[1]


def test_a_nan_in_evaluation_is_only_a_warning(verdict):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"run_dir": "run", "plugins": {"nan_check": {}}}
    with opwatch.Monitor(config, model, optimizer) as monitor, torch.no_grad():
        for x in monitor.batches([torch.full((1, 1), torch.nan)], training=False):
            model(x)
    found = verdict("run")
    assert (found["first_failure"], found["finding_count"]) == (None, 1)
    assert [warning["event"] for warning in found["warnings"]] == ["nonfinite"]


@pytest.mark.parametrize("event", ["nonfinite", "slow_layer"])
def test_a_warning_without_a_message_goes_by_its_name(cli, event):
    run = write_run("run", [line(event, 2, plugin="mine", level="warning")])
    assert cli("report", run)[1].endswith(f"  step 2  {event}\n")


LATER = "2026-01-02T09:00:00+00:00"
FINDING = line("nonfinite", 3, 1, plugin="n", level="error", timestamp=LATER)
CRASH = line("end", 3, error="RuntimeError: connection closed")


@pytest.mark.parametrize(
    ("events", "first", "status"),
    [
        ([step_line(3, "nan"), CRASH, FINDING], ("finding", 3, 1), "failed"),
        ([step_line(2, "inf"), CRASH, FINDING], ("loss", 2, 0), "failed"),
        ([line("stuck", 3, 1, level="error"), CRASH], ("error", 3, 1), "failed"),
        ([CRASH], ("exception", 3, 0), "failed"),
        ([FINDING, step_line(1, "nan", attempt=1)], ("finding", 3, 1), "unfinished"),
        ([FINDING, step_line(0, "nan", attempt=1)], ("loss", 0, 0), "unfinished"),
        ([CRASH, line("end", 3, attempt=1, error=None)], ("exception", 3, 0), "finished"),
        ([line("end", error="KeyboardInterrupt: ")], None, "interrupted"),
        ([line("end", error=None), step_line(0, rank=1)], None, "unfinished"),
    ],
)
def test_what_went_wrong_first(verdict, cli, events, first, status):
    found = verdict(write_run("run", events))
    failure = found["first_failure"]
    assert (failure and (failure["type"], failure["step"], failure["rank"])) == first
    assert found["status"] == status
    assert cli("report", "run", "--html", "page.html")[0] == 0


@pytest.mark.parametrize("error", ["SIGTERM", "RuntimeError: timed out"])
def test_the_line_at_which_each_rank_stopped(verdict, cli, error):
    lines = "a.py:1", "a.py:1", "b.py:2", None
    ends = [line("end", 3, rank, error=error, source=at) for rank, at in enumerate(lines)]
    assert verdict(write_run("run", ends))["stopped_at"] == [
        {"source": "b.py:2", "ranks": [2]},
        {"source": "a.py:1", "ranks": [0, 1]},
    ]
    out = cli("report", "run", "--html", "page.html")[1]
    assert "  stopped  rank 2 at b.py:2; rank 0-1 at a.py:1\n" in out
    assert "rank 2 at b.py:2" in Path("page.html").read_text(encoding="utf-8")


def test_a_busy_run_still_fits_one_screen(cli):
    events = [step_line(step, skipped=step % 2 == 0) for step in range(300)]
    events += [line(f"w{i % 50}", i, level="warning", message="a\nb" * 999) for i in range(300)]
    events += [FINDING | {"step": step} for step in range(200, 300, 2)]
    events += [line("quant_stats", name=f"n{i}", snr_db=99 - i, plugin="q") for i in range(99)]
    events += [line("quant_stats", 1, name="n98", snr_db="inf", plugin="q")]
    lines = cli("report", write_run("run", events))[1].splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 220
    assert "Warnings after it (94 earlier ones are in --json)" in lines
    assert [text.split()[0] for text in lines[-5:]] == ["n97", "n96", "n95", "n98", "n94"]


def test_a_page_that_cannot_be_written(cli):
    log = write_run("run", [step_line(0)]) / "events-000.jsonl"
    before = log.read_bytes()
    assert cli("report", "run", "--html", log)[0] == 2
    assert log.read_bytes() == before
    status, out, err = cli("report", "run", "--html", "run")
    assert (status, "after 1 step" in out, "cannot write run" in err) == (2, True, True)
    assert cli("report", "run", "--html", "new/page.html")[0] == 0
    assert Path("new/page.html").exists()


def test_the_pictured_example(verdict, cli):
    script = (ROOT / "examples/unstable_attention.py").read_text()
    Path("train.py").write_text(script.replace("1.03", "1.5"))  # the same end, sooner
    with pytest.raises(opwatch.NonFiniteError), opwatch.Monitor(ROOT / "configs/report.yaml"):
        runpy.run_path(str(Path("train.py").absolute()), run_name="__main__")
    finding = verdict("runs/unstable")["first_failure"]["finding"]
    assert (finding["op"], finding["cause"]) == ("aten.exp", "float32 overflow")
    assert "  line     train.py:" in cli("report", "runs/unstable")[1]
