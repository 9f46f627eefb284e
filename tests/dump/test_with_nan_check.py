"""`dump` and `tensor_stats` in steps that `nan_check` runs again, skips or stops."""

import math
from contextlib import suppress

import pytest
import torch

import opwatch
from helpers.dump_support import Net, batches, config, rows
from helpers.support import read_events

MODES = ["every_op", "replay"]
DUMP = {"fields": {"x": "batch:x", "y": "module:head", "dy": "grad:head"}, "params": ["head.bias"]}
STATS = {"select": ["module:head", "param_grad:head.weight", "param:head.bias"]}


def poisoned(count, bad, device="cpu"):
    for index, batch in enumerate(batches(count, size=2, device=device)):
        if index == bad:
            batch["x"][1, 0] = math.nan
        yield batch


def run(data, model=None, accumulate=1, managed=True, after=None, stats=STATS, **check):
    model = model or Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = config(nan_check=check, dump=DUMP, tensor_stats=stats)
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        for index, batch in enumerate(monitor.batches(data) if managed else data, 1):
            model(batch["x"]).square().mean().backward()
            if index % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                if after:
                    after(model)


def statistics(name):
    return [event for event in read_events("run", "tensor_stats") if event["name"] == name]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("accumulate", "managed"), [(1, True), (2, True), (1, False)])
def test_a_skipped_step_is_recorded_once(mode, accumulate, managed, device):
    data = poisoned(4 * accumulate, accumulate, device)
    run(data, Net().to(device), accumulate, managed, mode=mode, action="skip")
    found = [(row["step"], row["batch"], row["row"]) for row in rows()]
    assert found == [(s, b, r) for s in range(4) for b in range(accumulate) for r in range(2)]
    assert [at for at, row in enumerate(rows()) if math.isnan(row["y"][0])] == [2 * accumulate + 1]
    biases = [row["values"] for row in rows("run/dump/_params")]
    assert biases[0] == biases[1] != biases[2] != biases[3]
    calls = [(event["step"], event["call"]) for event in statistics("module:head")]
    assert calls == [(step, call) for step in range(4) for call in range(accumulate)]
    assert [e["num_nan"] > 0 for e in statistics("param_grad:head.weight")] == [0, 1, 0, 0]
    assert not read_events("run", "early_warning")


@pytest.mark.parametrize("mode", MODES)
def test_the_step_that_stops_the_run_is_kept(mode, device):
    with pytest.raises(opwatch.NonFiniteError):
        run(poisoned(4, 2, device), Net().to(device), mode=mode)
    assert [(row["step"], row["id"]) for row in rows()] == [(n // 2, str(n)) for n in range(6)]
    assert math.isnan(rows()[-1]["dy"][0])
    assert [event["num_nan"] for event in statistics("module:head")] == [0, 0, 2]


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_error_at_a_steps_end_leaves_its_records_with_that_step(goes_on):
    class Spoiler(torch.optim.SGD):
        def step(self):
            model.head.bias.data.fill_(math.nan if index == 1 else 0)

    model = Net()
    optimizer = Spoiler(model.parameters())
    settings = config(nan_check={}, dump={"fields": DUMP["fields"]}, tensor_stats=STATS)
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        for index, batch in enumerate(monitor.batches(batches(2 + goes_on, size=1))):  # noqa: B007
            model(batch["x"]).sum().backward()
            with suppress(opwatch.NonFiniteError):
                optimizer.step()
            model.head.bias.data.zero_()
    steps = list(range(2 + goes_on))
    assert [event["step"] for event in read_events("run", "nonfinite")] == [1]
    assert [row["step"] for row in rows()] == steps
    assert [event["step"] for event in statistics("module:head")] == steps


def test_an_evaluation_before_the_second_run_of_a_step_loses_no_record():

    @torch.no_grad()
    def evaluate(model):
        model.eval()(torch.ones(3, 4))
        model.train()
        evaluations.append(1)

    evaluations = []
    stats = {"select": ["module:head"], "evaluation": True}
    run(poisoned(3, 1), after=evaluate, stats=stats, mode="replay", action="skip")
    training = [event["training"] for event in statistics("module:head")]
    assert (training.count(True), training.count(False)) == (3, len(evaluations))
