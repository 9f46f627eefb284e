"""Every release must open what record_checks.py once stored in v1-checks/, and go on from it."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opwatch
from helpers.commands import cli  # noqa: F401

SAMPLE = Path(__file__).with_name("v1-checks")
RECORDER = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("record_checks.py"))))
FIRST, SECOND = RECORDER.CORRUPT


def ask(run_dir, query):
    with opwatch.load_run(run_dir) as run:
        rows = run.sql(query).fetchall()
        assert run.notices == []
    return rows


def test_each_samples_loss():
    rows = ask(SAMPLE / "run", "SELECT step, row, id::INT, count, loss FROM samples ORDER BY ALL")
    assert [row[:4] for row in rows] == [(*divmod(id, 8), id, 1) for id in range(320)]
    first = RECORDER.data()[0]
    expected = (first["x"].sum(dim=1) / 2 - first["y"]).square()
    assert [row[4] for row in rows[:8]] == pytest.approx(expected.tolist(), abs=1e-5)


def test_problems_and_the_steps_signals(cli):  # noqa: F811
    report = json.loads(cli("report", SAMPLE / "run", "--json", "--html", "page.html")[1])
    assert [(p["kind"], p["parameters"], p["samples"]) for p in report["problems"]] == [
        ("parameter_not_in_optimizer", ["bias"], []),
        ("bad_sample", [], [str(FIRST)]),
    ]
    query = "SELECT max(lr), arg_max(step, grad_norm) FROM steps"
    assert ask(SAMPLE / "run", query) == [(0.002, FIRST // 8)]


def test_a_spikes_bundle():
    (folder,) = SAMPLE.glob("run/spike_check/step-*")
    bundle = opwatch.load_bundle(folder)
    assert (bundle.finding.kind, bundle.finding.step) == ("spike", FIRST // 8)
    assert bundle.batch["y"][FIRST % 8] == 200


def test_a_resumed_run_has_its_baselines():
    shutil.copytree(SAMPLE / "run", "run")
    RECORDER.train(RECORDER.data()[RECORDER.SAVED_BEFORE :], torch.load(SAMPLE / "checkpoint.pt"))
    query = "SELECT attempt, samples FROM problems WHERE kind = 'bad_sample' ORDER BY step"
    assert ask("run", query) == [(0, [str(FIRST)]), (1, [str(SECOND)])]
    assert ask("run", "SELECT count(*) FROM samples") == [(RECORDER.STEPS * 8,)]
