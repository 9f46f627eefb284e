"""The configs and the example plugin of a release work as they were written. Never edit them."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import opwatch
from helpers.packages import install, own_imports  # noqa: F401
from helpers.probes import learn
from helpers.support import read_events
from opwatch.config import load_config

PROGRAMS = Path(__file__).with_name("3812b3e-programs")


@pytest.mark.parametrize("path", sorted(PROGRAMS.glob("configs/*")), ids=lambda path: path.stem)
def test_a_config_gets_nothing_from_the_default(path):
    config = load_config(path)
    assert config.decide == "now"
    assert not {"spike_check", "loop_check"} & config.plugins.keys()
    assert {entry.on_error for entry in config.plugins.values()} == {"raise"}


def test_the_example_plugin(device, own_imports, tmp_path, monkeypatch):  # noqa: F811
    install(tmp_path, "released", "from opwatch_dead_units import *", dead_units="DeadUnits")
    shutil.copytree(PROGRAMS / "opwatch_dead_units", "opwatch_dead_units")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("opwatch_dead_units")]:
        monkeypatch.delitem(sys.modules, name)
    torch.manual_seed(0)
    model = nn.Sequential()
    model.hidden, model.relu, model.head = nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1)
    model.hidden.bias.data[:4] = -100
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)
    with opwatch.Monitor(PROGRAMS / "watch.yaml") as monitor:
        for _ in range(100):
            learn(model, optimizer, torch.randn(8, 4, device=device))
    count, warning = (event for event in read_events(monitor.run_dir) if event["plugin"])
    assert (count["first"], warning["event"]) == ([0, 1, 2, 3], "dying_layer")
    assert Path(sys.modules["opwatch_dead_units"].__file__).is_relative_to(tmp_path)
