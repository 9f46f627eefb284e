"""`bake()`."""

import copy

import pytest
import torch
from torch import nn

import opwatch
from helpers.quantizing import FORMATS, Net, assert_same_bits, config_of, data, sgd, train
from opwatch_plugins.fake_quant import FakeQuantizer

SCHEMES = [
    *({"format": name} for name in FORMATS),
    {"bits": 3, "group_size": 8, "symmetric": False},
    {"bits": 3, "axis": 0, "observer": "ema_abs_max", "rounding": "stochastic"},
]


@torch.no_grad()
def evaluate(model, monitor, x):
    return next(model(batch) for batch in monitor.batches([x], training=False))


@pytest.mark.parametrize("options", SCHEMES, ids=str)
def test_the_baked_model_is_the_simulated_one_inside_the_monitor_and_out(options, device):
    model, (x, *batches) = Net().to(device), data(3, device)
    config = config_of({"select": "param:head.*", "skip": True}, {"select": "param:*t", **options})
    with opwatch.Monitor(config, model, optimizer := sgd(model)) as monitor:
        train(model, optimizer, monitor.batches(batches))
        simulated, head = evaluate(model, monitor, x), model.head.weight.clone()
        for _ in range(2):
            names = monitor.plugin("fake_quant").bake()
            assert_same_bits(evaluate(model, monitor, x), simulated)
    assert names == [f"param:{name}.weight" for name in ("first", "shared.up", "shared.down")]
    assert model.head.weight.equal(head)
    loaded = Net().to(device)
    loaded.load_state_dict(model.state_dict())
    assert_same_bits(loaded(x), simulated)


def test_scales_follow_the_weights_again_once_they_train():
    model, x = nn.Linear(32, 32, bias=False), torch.eye(32)
    with opwatch.Monitor(config_of({"select": "param:*"}), model, sgd(model)) as monitor:
        monitor.plugin("fake_quant").bake()
        train(model, sgd(model), monitor.batches(data(1)))
        model.weight.data *= 10
        assert evaluate(model, monitor, x).T.equal(FakeQuantizer()(model.weight))


def test_a_tied_weight_is_baked_by_any_of_its_paths_before_any_forward_pass():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
    model[1].weight = model[0].weight
    expected = FakeQuantizer(3)(model[0].weight)
    with opwatch.Monitor(config_of({"select": "param:1.weight", "bits": 3}), model) as monitor:
        monitor.plugin("fake_quant").bake()
    assert model[1].weight is model[0].weight and model[0].weight.equal(expected)


@pytest.mark.parametrize(
    ("options", "problem"), [({"axis": 1}, "out of range"), ({"dequantize": False}, "levels")]
)
def test_an_error_leaves_every_weight_as_it_was(options, problem):
    model = Net()
    before = copy.deepcopy(model.state_dict())
    config = config_of({"select": "param:head.bias", **options}, {"select": "param:*", "bits": 2})
    refused = pytest.raises(opwatch.ConfigError, match=f"param:head.bias: .*{problem}")
    with opwatch.Monitor(config, model) as monitor, refused:
        monitor.plugin("fake_quant").bake()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
