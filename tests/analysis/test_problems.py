"""The event `problem`, from a plugin's call to the report's verdict."""

import json

import pytest

import opwatch
from helpers.recorded_runs import HOSTILE, line, step_line, write_run
from opwatch.events.models import Common, Problem
from opwatch.testing import run_plugin


class Reporting:
    def __init__(self, config, context):
        self.report = context.report_problem

    @opwatch.hookimpl
    def on_step_end(self, step):
        if step.index == 1:
            self.report("frozen", "It is frozen.", "Thaw it.", level="info")
        if step.index == 2:
            where = {"module": "head", "source": "train.py:7", "parameters": ("head.weight",)}
            blamed = {"samples": [41, 7], "named_by": "index", "evidence": {"loss": float("inf")}}
            self.report("bad_sample", "Odd.", "Drop\nit.", step=0, tokens=[3], **where, **blamed)


def test_a_problem_reaches_the_log_stderr_and_the_view(capsys):
    meant, problem = run_plugin(Reporting, settings={"run_dir": "run"}).events
    empty = {"samples": [], "parameters": [], "action": "warn", "level": "info", "step": 1}
    assert meant == meant | empty | dict.fromkeys(["evidence", "named_by", "module", "source"])
    assert meant.keys() == Problem.model_fields.keys() | Common.model_fields.keys()
    assert (problem["step"], problem["tokens"]) == (0, [3])
    assert capsys.readouterr().err.splitlines()[1:] == [
        "opwatch: warning (plugin, step 0): Odd. [bad_sample]",
        "  module   head",
        "  line     train.py:7",
        "  samples  indices 41, 7 of the data set",
        r"  advice   Drop\nit.",
    ]
    with opwatch.load_run("run") as run:
        asked = "SELECT kind, level, samples, parameters, (evidence->>'loss')::DOUBLE FROM problems"
        assert run.sql(f"{asked} ORDER BY step").fetchall() == [
            ("bad_sample", "warning", ["41", "7"], ["head.weight"], float("inf")),
            ("frozen", "info", [], [], None),
        ]


def problem(kind, step, rank=0, **fields):
    fields = {"level": "warning", "message": f"{kind} on {rank}", "advice": "Mend it."} | fields
    return line("problem", step, rank, plugin="p", kind=kind, **fields)


@pytest.fixture
def report(cli):
    def report(*problems):
        ranks = [
            [line("start", rank=rank, world_size=2), step_line(0, rank=rank), line("end", 1, rank)]
            for rank in (0, 1)
        ]
        write_run("run", [*ranks[0], *ranks[1], *problems])
        text = cli("report", "run", "--html", "page.html")[1]
        with open("page.html") as page:  # noqa: PTH123
            box = page.read().partition('<div id="verdict" class="')[2].partition("</div>")[0]
        return text, json.loads(cli("report", "run", "--json")[1]), box

    return report


def test_a_run_that_diverged_is_not_called_healthy(report):
    samples = [problem("bad_sample", step, samples=[HOSTILE], named_by="id") for step in range(9)]
    climb = [problem("divergence", 40, rank, evidence={"to": 7.5}) for rank in (1, 0)]
    text, verdict, box = report(*samples, *climb)
    headline = "The run diverged at step 40, and has 10 problems: divergence, bad_sample."
    assert headline in text
    assert "step 40, rank 0-1: divergence on 0 [divergence]\n    advice   Mend it." in text
    assert "Problems (5 more are in" in text
    assert text.replace("\n", "").isprintable()
    assert box.startswith("troubled")
    assert headline in box
    assert "No failure" not in text + box
    assert (verdict["problem_count"], verdict["warnings"]) == (10, [])
    last = verdict["problems"][-1]
    assert (last["ranks"], last["evidence"]) == ([0, 1], {"to": 7.5})


def test_only_what_is_the_same_is_one_problem(report):
    _, verdict, _ = report(
        *(problem("rows", 1, rank, samples=[3], named_by="row") for rank in (0, 1)),
        *(problem("ids", 1, rank, samples=[rank], named_by="id") for rank in (0, 1)),
        *(problem("twice", 1, rank, message=text) for text in "ab" for rank in (0, 1)),
    )
    assert sorted((each["kind"], each["ranks"]) for each in verdict["problems"]) == [
        *[("ids", [0]), ("ids", [1]), ("rows", [0]), ("rows", [1])],
        *[("twice", [0, 1])] * 2,
    ]


def test_what_is_probably_meant_stands_apart(report):
    text, verdict, box = report(problem("frozen", 1, level="info"))
    assert "No failure is on record.\n\nProbably meant\n  step 1, rank 0  frozen on 0" in text
    assert (verdict["problem_count"], len(verdict["problems"])) == (0, 1)
    assert box.startswith("good")
