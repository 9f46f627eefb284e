"""The hook `on_event`."""

import pytest
import torch

import opwatch
from helpers.support import read_events


class Listening:
    def __init__(self, config, context):
        self.seen, self._context = [], context

    @opwatch.hookimpl
    def on_event(self, event):
        self.seen.append(event)


class Echoing(Listening):
    @opwatch.hookimpl
    def on_event(self, event):
        self.seen.append(event)
        self._context.log.info("echo", of=event["event"], rank=9)


class Failing(Listening):
    @opwatch.hookimpl
    def on_event(self, event):
        if event["event"] == "step":
            raise KeyError("x")


def train(**plugins):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor({"run_dir": "run", "plugins": plugins}, model, optimizer) as monitor:
        for batch in monitor.batches(torch.ones(2, 3, 2)):
            model(batch).sum().backward()
            optimizer.step()
    return monitor


def test_it_gets_every_line_of_the_log():
    monitor = train(mine={"use": Listening}, tensor_stats={}, echo={"use": Echoing})
    assert monitor.plugin("mine").seen == read_events("run")
    assert monitor.plugin("echo").seen == [e for e in read_events("run") if e["event"] != "echo"]


def test_plugins_that_answer_each_other_come_to_an_end():
    train(a={"use": Echoing}, b={"use": Echoing})
    assert len(read_events("run", "echo")) == 4 * len(["start", "step", "step", "end"])


def test_a_failure_is_the_plugins_own():
    monitor = train(bad={"use": Failing, "on_error": "disable"}, mine={"use": Listening})
    assert [e["hook"] for e in monitor.plugin("mine").seen if "hook" in e] == ["on_event"]
    with pytest.raises(opwatch.PluginError, match="'bad' failed in on_event"):
        train(bad={"use": Failing})
