"""Memory does not grow with accumulation."""

import weakref

import pytest
import torch
from torch import nn

from helpers.checking import Regressor, checked, logged, poisoned_batches
from helpers.probes import Story, monitor_with
from opwatch.hosting import plan


def alive_after(monitor, model, count, copies):
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.01), []
    with monitor:
        for batch in monitor.batches(torch.ones(4, 8) for _ in range(count)):
            x = batch.clone() if copies else batch
            inputs.append(weakref.ref(x))
            model(x).mean().backward()
        alive = sum(each() is not None for each in inputs)
        optimizer.step()
    return alive


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("action", ["raise", "skip"])
def test_every_op_keeps_no_earlier_input(action, copies):
    model = nn.Linear(8, 1)
    config = {"plugins": {"nan_check": {"action": action}, "tensor_stats": {"select": ["loss"]}}}
    assert alive_after(monitor_with({}, model, config=config), model, 80, copies) == 1


def test_replay_keeps_inputs_up_to_its_cap(monkeypatch):
    monkeypatch.setattr(plan, "MAX_KEPT_BYTES", 10 * 4 * 8 * 4)
    model = nn.Linear(8, 1)
    assert alive_after(checked(model, mode="replay"), model, 80, copies=False) == 11


def test_a_plugin_that_has_not_said_otherwise_gets_all_the_batches():
    model = nn.Linear(8, 1)
    assert alive_after(monitor_with({"story": Story}, model), model, 80, copies=False) == 80


class Kinked(nn.Linear):
    """Its loss stays finite where its gradient does not."""

    def __init__(self):
        super().__init__(4, 4, bias=False)

    def forward(self, x, y):
        return (super().forward(x) * (x[:, 2:3] > -50)).square().sqrt().mean()


def accumulate(model, bad, arrange=lambda x: x, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with checked(model, optimizer, action="skip", config={"sample_id": "id"}, **options) as monitor:
        for batch in monitor.batches(poisoned_batches("cpu", bad)):
            model(arrange(batch["x"]), batch["y"]).backward()
        optimizer.step()
    return logged(monitor)[0]


@pytest.mark.parametrize("kind", [Regressor, Kinked])
def test_every_op_names_the_sample_of_an_early_pass_that_the_loop_rearranged(kind):
    event = accumulate(kind(), 1, lambda x: x[[1, 2, 0]])
    assert (event["batch"], event["samples"]) == (1, [11])


def test_replay_keeps_the_pass_whose_loss_is_bad_and_says_when_it_lacked_one(monkeypatch):
    monkeypatch.setattr(plan, "MAX_KEPT_BYTES", 100)
    event = accumulate(Regressor(), 1, mode="replay")
    assert (event["op"], event["samples"]) == ("aten.log", [11])
    event = accumulate(Kinked(), 1, mode="replay")
    assert event["op"] is None and "the rerun lacked 4 of 6 passes" in event["note"]
