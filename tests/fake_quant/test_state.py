"""Observers under the plugin: freezing, recomputing, resuming and exporting."""

import io
import json
from functools import partial

import pytest
import torch
from safetensors import safe_open
from torch.utils.checkpoint import checkpoint

import opwatch
from helpers.quantizing import FORMATS, Net, assert_same_bits, config_of, data, sgd, train, watched
from helpers.support import read_events
from opwatch_plugins.fake_quant import FakeQuantizer

RULES = [
    {"select": "param:*.weight", "bits": 4, "axis": 0, "observer": "ema_abs_max"},
    {
        "select": "input:shared.down",
        "bits": 4,
        "axis": -1,
        "observer": "range_abs_max",
        "window": 3,
    },
    {"select": "input:shared*", "bits": 5, "observer": "moving_average_abs_max"},
    {"select": "module:shared.up", "observer": "ema_abs_max", "zero_clipped_grad": True},
    {"select": "grad:shared.down", "observer": "ema_abs_max"},
]


def states_of(monitor):
    return monitor.plugin("fake_quant").state_dict()["states"].cpu()


def stats_of(monitor):
    events = read_events(monitor.run_dir, "quant_stats")
    return {(event["step"], event["name"]): (event["scale"], event["calls"]) for event in events}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_neither_observes_twice_nor_quantizes_differently(reentrant, device):
    config = config_of(*RULES, every_steps=1)
    plain, saving = Net().to(device), Net(partial(checkpoint, use_reentrant=reentrant)).to(device)
    expected, first = watched(config, plain, data(2, device), accumulate=2)
    losses, second = watched(config, saving, data(2, device), accumulate=2)
    assert_same_bits(losses, expected)
    assert_same_bits(saving.first.weight, plain.first.weight)
    torch.testing.assert_close(saving.shared.up.weight, plain.shared.up.weight)
    assert stats_of(second) == stats_of(first)
    assert states_of(second).sort().values.equal(states_of(first).sort().values)


def test_a_weight_is_observed_once_a_step():
    model, expected = Net(), FakeQuantizer(observer="ema_abs_max")
    config = config_of({"select": "param:shared.up.weight", "observer": "ema_abs_max"})
    optimizer = sgd(model)
    with opwatch.Monitor(config, model, optimizer) as monitor:
        for _ in range(3):
            expected(model.shared.up.weight)
            train(model, optimizer, monitor.batches(data(3), training=True), accumulate=3)
        assert states_of(monitor).equal(expected.state)


@pytest.mark.parametrize("training", [False, None])
def test_evaluation_leaves_no_trace(training, device):
    config, model = config_of(*RULES), Net().to(device)
    expected, _ = watched(config, Net().to(device), data(2, device) * 2)
    optimizer = sgd(model)
    with opwatch.Monitor(config, model, optimizer) as monitor:
        losses = []
        for _ in range(2):
            with torch.no_grad():
                for x in monitor.batches(data(2, device), training=training):
                    model(x * 100)
            losses.append(train(model, optimizer, monitor.batches(data(2, device))))
    assert_same_bits(torch.cat(losses), expected)


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, [1, 2, 2, 2]),
        ({"observer": "moving_average_abs_max", "rate": 1}, [1, 1.5, 1.5, 1.5]),
        ({"dynamic": True}, [1, 2, 3, 4]),
        ({"group_size": 8}, [1, 2, 3, 4]),
    ],
)
def test_freeze_step(options, scales):
    config = config_of({"select": "input:first", **options}, freeze_step=2, every_steps=1)
    _, monitor = watched(config, Net(), [torch.full((1, 32), n + 1.0) for n in range(4)])
    assert [event["scale"] for event in read_events(monitor.run_dir, "quant_stats")] == scales


def test_a_resumed_run_is_bit_identical(device):
    config, batches = config_of(*RULES, start_step=1, freeze_step=5), data(7, device)
    expected, _ = watched(config, Net().to(device), batches)
    model, file = Net().to(device), io.BytesIO()
    optimizer = sgd(model)
    with opwatch.Monitor(config, model, optimizer) as monitor:
        train(model, optimizer, monitor.batches(batches[:3]))
        torch.save([model.state_dict(), monitor.state_dict()], file)
    file.seek(0)
    weights, state = torch.load(file, map_location="cpu")
    model = Net().to(device)
    model.load_state_dict(weights)
    optimizer = sgd(model)
    with opwatch.Monitor(config, model, optimizer) as monitor:
        monitor.load_state_dict(state)
        assert_same_bits(train(model, optimizer, monitor.batches(batches[3:])), expected[3:])

    changed = config_of({"select": "param:*.weight", "axis": 0})
    with opwatch.Monitor(changed, model, optimizer) as monitor:
        monitor.load_state_dict(state)
        with pytest.raises(opwatch.ConfigError, match=r"first\.weight.*another observer"):
            train(model, optimizer, monitor.batches(batches))


@pytest.mark.parametrize("freeze_step", [None, 1])
@pytest.mark.parametrize(
    "options",
    [
        *({"format": name} for name in FORMATS),
        {"bits": 12, "axis": 0},
        {"bits": 8, "axis": -1},
        {"bits": 4, "group_size": 8},
    ],
)
def test_exported_weights_give_the_model_that_was_evaluated(options, freeze_step, device):
    rules = [{"select": "param:*.weight", **options}, {"select": "module:head", "bits": 16}]
    model, x = Net().to(device), data(1, device)[0] / 100
    config, optimizer = config_of(*rules, export=True, freeze_step=freeze_step), sgd(model)
    with opwatch.Monitor(config, model, optimizer) as monitor:
        train(model, optimizer, monitor.batches(data(3, device)))
        (evaluated,) = (model(batch) for batch in monitor.batches([x], training=False))
    (event,) = read_events(monitor.run_dir, "quant_export")
    with safe_open(event["path"], "pt") as file:
        described = json.loads(file.metadata()["opwatch.fake_quant"])
        assert described["version"] == 1
        for name, weight in model.named_parameters():
            if about := described["tensors"].get(f"param:{name}"):
                levels, step = (
                    file.get_tensor(f"param:{name}/{key}") for key in ("levels", "step")
                )
                assert levels.element_size() == (2 if about["bits"] > 8 else 1)
                if about["group_size"]:
                    step = step.repeat_interleave(about["group_size"], about["axis"])
                weight.data.copy_(levels.float() * step)
        scale = file.get_tensor("module:head/scale").item()
    torch.testing.assert_close(model(x).clamp(-scale, scale), evaluated, rtol=0, atol=scale / 30000)
