"""Once training is under way, what dump or tensor_stats cannot do is a warning."""

import pytest
import torch
from torch import nn

import opwatch
from helpers.dump_support import Net, batches, config, rows, train
from helpers.support import read_events
from opwatch_plugins.dump.gather import Copier
from opwatch_plugins.tensor_stats.scanner import StatsScanner

FIELDS = {"x": "batch:x", "y": "module:head", "dy": "grad:head"}


def loop(settings, passes, data, model=None):
    """`passes(step, batch)` gives the model's inputs. The weights never change."""
    model = Net() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        for step, batch in enumerate(monitor.batches(data)):
            for x in passes(step, batch):
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def steps_with(column):
    return sorted({row["step"] for row in rows() if row.get(column) is not None})


def warned():
    return {event["name"] for event in read_events("run", "dump_left_out")}


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("cuts", [[4, 4], [8, 4, 4], [4, 2, 2, 2, 2], [5, 3]], ids=str)
def test_a_batch_that_is_retried_in_parts_is_left_out(cuts, bad_step, device):
    def passes(step, batch):
        x = batch["x"]
        return torch.cat([x, x])[-sum(cuts) :].split(cuts) if step == bad_step else [x]

    data = list(batches(4, device=device))
    model = loop(config(dump={"fields": FIELDS}), passes, data, Net().to(device))
    assert steps_with("x") == [0, 1, 2, 3]
    assert steps_with("y") == steps_with("dy") == sorted({0, 1, 2, 3} - {bad_step})
    inputs = torch.cat([batch["x"] for batch in data])
    for row in (row for row in rows() if row["y"] is not None):
        assert row["y"] == pytest.approx(model(inputs[int(row["id"])]).tolist(), abs=1e-5)
    assert warned() == {"module:head", "grad:head"}
    assert read_events("run", "dump_summary")[0]["left_out"] == 2 * sum(n != 8 for n in cuts)


@pytest.mark.parametrize("bad_step", [0, 1])
def test_a_ragged_part_that_happens_to_fit_gets_no_ids(bad_step):
    data = [
        batch | {"x": torch.ones(7, 4), "n": torch.tensor([3, 2, 2])} for batch in batches(3, 3)
    ]
    settings = config(dump={"fields": {"y": "module:head"}}) | {"ragged": {"x": {"lengths": "n"}}}
    loop(settings, lambda step, b: b["x"].split([3, 4] if step == bad_step else 7), data)
    assert steps_with("y") == sorted({0, 1, 2} - {bad_step})


def test_a_field_that_first_appears_late_and_does_not_fit_is_never_dumped():
    lengths = [1, 5, 8, 12]  # sequence first, so the third batch fits by chance
    settings = config(dump={"fields": FIELDS, "start_step": 1})
    loop(settings, lambda step, batch: [batch["x"].expand(lengths[step], 8, 4)], batches(4))
    assert (steps_with("x"), steps_with("y")) == ([1, 2, 3], [])
    assert "rest of the run" in read_events("run", "dump_left_out")[-1]["message"]


def failing(monkeypatch, owner, method, calls, error):
    original, count = getattr(owner, method), iter(range(10**6))

    def fail(*args):
        if next(count) in calls:
            raise error
        return original(*args)

    monkeypatch.setattr(owner, method, fail)


@pytest.mark.parametrize(
    ("error", "step"),
    [(torch.OutOfMemoryError("no room"), 0), (opwatch.OpwatchError("no room"), 1)],
    ids=["device", "cap"],
)
def test_a_lack_of_memory_costs_only_those_records(monkeypatch, error, step):
    failing(monkeypatch, Copier, "snapshot", {2 * step, 2 * step + 1}, error)
    failing(monkeypatch, StatsScanner, "add", {step}, error)
    dump = {"fields": {"y": "module:head"}, "params": ["head.bias"]}
    train(config(dump=dump, tensor_stats={"select": ["module:head"]}), batches(3))
    others = sorted({0, 1, 2} - {step})
    assert steps_with("y") == [row["step"] for row in rows("run/dump/_params")] == others
    assert [event["step"] for event in read_events("run", "tensor_stats")] == others
    assert warned() == {"module:head", "param:head.bias"}
    assert "no room" in read_events("run", "tensor_stats_unreadable")[0]["message"]


def test_a_cap_that_is_too_low_from_the_start_is_an_error(monkeypatch):
    failing(monkeypatch, StatsScanner, "add", {0}, opwatch.OpwatchError("device.memory_mb"))
    with pytest.raises(opwatch.OpwatchError, match="memory_mb"):
        train(config(tensor_stats={}), batches(1))


def test_tensor_stats_passes_over_a_dtype_without_arithmetic():
    model = Net()
    model.register_buffer("packed", torch.zeros(4, dtype=torch.uint8).view(torch.bits8))
    train(config(tensor_stats={"select": ["buffer:*", "module:head"]}), batches(2), model)
    assert len(read_events("run", "tensor_stats")) == 2
    assert read_events("run", "tensor_stats_unreadable")[0]["name"] == "buffer:packed"


@pytest.mark.gpu
def test_a_failed_launch_does_not_shift_the_statistics_of_later_tensors(monkeypatch):
    failing(monkeypatch, opwatch.plugin.Kernel, "launch_struct", {0}, RuntimeError("no kernel"))
    model = nn.Linear(4, 2).cuda()
    loop(
        config(tensor_stats={"select": ["param:*"]}),
        lambda _, b: [b["x"].cuda()],
        batches(2),
        model,
    )
    found = [(e["name"], e["max"]) for e in read_events("run", "tensor_stats")]
    expected = [(f"param:{name}", p.max().item()) for name, p in model.named_parameters()]
    assert found == (expected * 2)[1:]
