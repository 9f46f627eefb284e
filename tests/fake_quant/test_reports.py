"""`quant_stats` in runs that only evaluate, and the warning of a wrecked tensor."""

import pytest
import torch
from torch import nn

import opwatch
from helpers.quantizing import Net, config_of, data, seeded, sgd, watched
from helpers.support import read_events

RULES = [{"select": "param:first.weight"}, {"select": "input:head"}]
LOOPS = {
    "said": lambda monitor, batches: monitor.batches(batches, training=False),
    "unsaid": lambda monitor, batches: monitor.batches(batches),
    "no batches": lambda monitor, batches: batches,
}


@pytest.mark.parametrize("apply", [True, False])
@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_run_that_only_evaluates_gives_stats(loop, has_optimizer, apply, device):
    model = Net().to(device).eval()
    optimizer = sgd(model) if has_optimizer else None
    config = config_of(*RULES, apply=apply)
    with opwatch.Monitor(config, model, optimizer) as monitor, torch.inference_mode():
        for x in LOOPS[loop](monitor, data(3, device)):
            model(x)
    weight, entering = read_events(monitor.run_dir, "quant_stats")
    assert (weight["name"], weight["calls"], weight["elements"]) == ("param:first.weight", 1, 1024)
    assert entering["elements"] == 128 * entering["calls"] and 35 < entering["snr_db"] < 55
    assert entering["calls"] == 3 or loop != "said"


def test_evaluation_is_left_out_once_the_run_trains():
    model = Net()
    with opwatch.Monitor(config_of(RULES[1]), model, optimizer := sgd(model)) as monitor:
        for training in False, True, False:
            for x in monitor.batches(data(2), training=training):
                with torch.set_grad_enabled(training):
                    loss = model(x).mean()
                if training:
                    loss.backward()
                    optimizer.step()
    (event,) = read_events(monitor.run_dir, "quant_stats")
    assert (event["step"], event["calls"]) == (0, 1)


def with_outlier():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    for layer in model:
        layer.weight.data = seeded(256, 256) / 16
        layer.weight.data[0, 0] = 4
    return model


def wrecks(rule, batches=None, **options):
    batches = batches or [seeded(8, 256)] * 3
    _, monitor = watched(config_of(rule, **{"every_steps": 1} | options), with_outlier(), batches)
    return read_events(monitor.run_dir, "quant_tensor_wrecked")


@pytest.mark.parametrize("every_steps", [1, None])
def test_one_scale_for_a_matrix_is_warned_of_once_with_a_cure_that_works(every_steps):
    rule = {"select": "param:*.weight", "bits": 4}
    (warning,) = wrecks(rule, every_steps=every_steps)
    assert sorted(warning["names"]) == ["param:0.weight", "param:1.weight"]
    assert "and 1 more: 100% of its values become zero" in warning["message"]
    assert "group_size such as 64" in warning["message"] and "axis" in warning["message"]
    for cure in {"group_size": 64}, {"axis": 0}, {"bits": 8}:
        assert not wrecks(rule | cure)
    assert not wrecks(rule, apply=False)


def test_a_frozen_scale_that_clips_is_told_from_a_coarse_one():
    batches = [seeded(8, 256) / 100, seeded(8, 256)]
    (warning,) = wrecks({"select": "input:0"}, batches, freeze_step=1)
    assert warning["step"] == 1 and "are clipped" in warning["message"]
    assert "dynamic: true" in warning["message"]
    assert not wrecks({"select": "input:0", "dynamic": True}, batches, freeze_step=1)


def test_gradients_are_told_to_round_stochastically():
    (warning,) = wrecks({"select": "grad:1", "bits": 2})
    assert "rounding: stochastic" in warning["message"]
    assert not wrecks({"select": "grad:1", "bits": 2, "rounding": "stochastic"})


def test_the_tail_of_a_softmax_is_no_wreck():
    assert not wrecks({"select": "input:0"}, [(seeded(8, 256) * 10).softmax(-1)])
