"""The package in examples/dead_units, as pip installs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import opwatch
from helpers.commands import cli  # noqa: F401
from helpers.packages import OFFLINE
from helpers.probes import learn
from helpers.support import ROOT, read_events

EXAMPLE = ROOT / "examples" / "dead_units"


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dead_units")
    source = shutil.copytree(EXAMPLE, folder / "source")  # a build litters its source folder
    python("-m", "pip", "install", *OFFLINE, "--target", folder / "site", source)
    shutil.rmtree(source / "src")
    return folder


def test_yaml_alone_enables_it(installed, monkeypatch, cli):  # noqa: F811
    monkeypatch.syspath_prepend(installed / "site")
    assert "dead_units (opwatch-dead-units 0.1.0)\n  Counts the units" in cli("plugins")[1]

    def train(*config):
        torch.manual_seed(0)
        model = nn.Sequential()
        model.hidden, model.relu, model.head = nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1)
        model.hidden.bias.data[:4] = -100
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with opwatch.Monitor(*config) as monitor:
            losses = [learn(model, optimizer, torch.randn(8, 4)).item() for _ in range(100)]
        return losses, read_events(monitor.run_dir)

    losses, events = train(EXAMPLE / "watch.yaml")
    count, warning = (event for event in events if event["plugin"] == "dead_units")
    assert (count["step"], count["name"], count["first"]) == (99, "module:relu", [0, 1, 2, 3])
    assert (warning["event"], warning["level"]) == ("dying_layer", "warning")
    assert losses == train({})[0]
    assert Path(sys.modules["opwatch_dead_units"].__file__).is_relative_to(installed / "site")


@pytest.mark.parametrize("marks", ["not gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_its_own_tests_pass(installed, monkeypatch, marks):
    monkeypatch.setenv("PYTHONPATH", str(installed / "site"), prepend=os.pathsep)
    summary = python("-m", "pytest", "-q", "-m", marks, cwd=installed / "source").splitlines()[-1]
    assert " passed" in summary
    assert "skipped" not in summary
