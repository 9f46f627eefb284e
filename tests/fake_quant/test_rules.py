"""The plugin against models that hold the same quantizers by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import opwatch
from helpers.quantizing import Net, assert_same_bits, config_of, data, seeded, sgd, train, watched
from helpers.support import ROOT, read_events
from opwatch_plugins.fake_quant import FakeQuantizer

AVERAGE = {"observer": "moving_average_abs_max", "bits": 5}


def test_rules_do_what_modules_would(device):
    by_hand, model = Net().to(device), Net().to(device)
    parametrize.register_parametrization(by_hand.first, "weight", FakeQuantizer(3, axis=0))
    parametrize.register_parametrization(by_hand.shared.up, "weight", FakeQuantizer(format="mxfp4"))
    entering, leaving = FakeQuantizer(**AVERAGE), FakeQuantizer(format="fp8_e4m3")
    backward = FakeQuantizer(format="fp8_e5m2")
    by_hand.shared.down.register_forward_pre_hook(lambda _, args: entering(*args))
    by_hand.shared.register_forward_hook(lambda _, args, output: leaving(output))
    by_hand.first.register_full_backward_pre_hook(lambda _, grads: (backward(*grads),))
    config = config_of(
        {"select": "param:first.weight", "bits": 3, "axis": 0},
        {"select": "param:head.*", "skip": True},
        {"select": "param:*.down.weight", "skip": True},
        {"select": "param:*.weight", "format": "mxfp4"},
        {"select": "input:*.down#0", **AVERAGE},
        {"select": "input:shared.down", "bits": 2},
        {"select": "module:shared", "format": "fp8_e4m3"},
        {"select": "grad:first", "format": "fp8_e5m2"},
    )
    batches = [x.requires_grad_() for x in data(4, device)]
    parameters, keys = list(model.parameters()), list(model.state_dict())
    losses, _ = watched(config, model, batches)
    assert_same_bits(losses, train(by_hand, sgd(by_hand), batches))
    assert_same_bits(model.first.weight, by_hand.first.parametrizations.weight.original)
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_tied_weights_are_quantized_wherever_they_are_used(name):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
    model[1].weight = model[0].weight
    tokens, master = torch.arange(10), model[0].weight.detach().clone()
    rules = [{"select": f"param:{name}", "bits": 3}, {"select": "param:*", "bits": 2}]
    with opwatch.Monitor(config_of(*rules, {"select": "input:0", "bits": 2}), model) as monitor:
        (out,) = (model(batch) for batch in monitor.batches([tokens]))
        assert model[1].weight is model[0].weight and model[0].weight.equal(master)
    quantized = FakeQuantizer(3)(master)
    assert_same_bits(out, quantized @ quantized.T)


def test_weights_that_a_parent_reads_are_quantized():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), seeded(2, 3, 8)
    expected = copy.deepcopy(layer)
    for name, parameter in expected.named_parameters():
        if name.endswith("weight"):
            parameter.data = FakeQuantizer(3)(parameter.data)
    with opwatch.Monitor(config_of({"select": "param:*weight", "bits": 3}), layer) as monitor:
        for batch in monitor.batches([x]):
            assert_same_bits(layer(batch), expected(x))
        with torch.no_grad():  # PyTorch's fused path
            torch.testing.assert_close(layer.eval()(x), expected(x))


def test_an_lstm_is_quantized(device):
    lstm, x = nn.LSTM(4, 4, device=device), seeded(3, 2, 4).to(device)
    expected = copy.deepcopy(lstm)
    with torch.no_grad():
        for parameter in expected.parameters():
            parameter.copy_(FakeQuantizer(3)(parameter))
    with opwatch.Monitor(config_of({"select": "param:*", "bits": 3}), lstm) as monitor:
        for batch in monitor.batches([x]):
            torch.testing.assert_close(lstm(batch)[0], expected(x)[0])


def test_nothing_happens_before_the_start_step():
    config = config_of({"select": "param:*.weight", "bits": 3}, start_step=2, every_steps=2)
    losses, monitor = watched(config, Net(), data(6))
    plain = train(model := Net(), sgd(model), data(6))
    assert losses.eq(plain).tolist() == [True, True, False, False, False, False]
    assert {event["step"] for event in read_events(monitor.run_dir, "quant_stats")} == {2, 4}


@pytest.mark.parametrize("observer", ["abs_max", "range_abs_max"])
def test_measuring_alone_changes_nothing(observer, device):
    selectors = ["param:*", "input:*", "module:*", "grad:*"]
    rules = [{"select": select, "bits": 3, "observer": observer} for select in selectors]
    model, plain = Net().to(device), Net().to(device)
    losses, monitor = watched(config_of(*rules, apply=False, every_steps=2), model, data(4, device))
    assert_same_bits(losses, train(plain, sgd(plain), data(4, device)))
    assert_same_bits(model.first.weight, plain.first.weight)
    events = read_events(monitor.run_dir, "quant_stats")
    assert {event["name"].partition(":")[0] + ":*" for event in events} == set(selectors)
    assert {event["step"] for event in events} == {0, 2}


def test_stats(device):
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 1)).to(device)
    first = torch.full((1, 8), 7.0, device=device)
    second = torch.tensor([[9, -8, 0.25, -0.25, 0.125, 0, 2.5, torch.nan]], device=device)
    config = config_of({"select": "module:0", "bits": 4}, freeze_step=1, every_steps=1)
    _, monitor = watched(config, model, [first, first, second, first], accumulate=2)
    exact, lossy = read_events(monitor.run_dir, "quant_stats")
    assert (exact["snr_db"], exact["clipped_fraction"], exact["step"]) == ("inf", 0, 0)
    signal = second[0, :7].square().sum() + 8 * 49
    noise = torch.tensor([2, 1, 0.25, 0.25, 0.125, 0.5]).square().sum()
    expected = {
        "name": "module:0",
        "step": 1,
        "format": "int",
        "bits": 4,
        "calls": 2,
        "elements": 16,
        "nonfinite": 1,
        "scale": 7,
        "snr_db": pytest.approx(10 * (signal.cpu() / noise).log10().item()),
        "clipped_fraction": 2 / 15,
        "flushed_fraction": 3 / 15,
    }
    assert {key: lossy[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"bits": 1}, r"rules\.1.*param:\*\.up\.weight.*bits must be from 2 to 16"),
        ({"group_size": -4}, r"rules\.1.*param:\*\.up\.weight.*group_size"),
        ({"axis": 2}, r"rules\.1 \(param:\*\.up\.weight\).*param:shared\.up\.weight: axis 2"),
        (
            {"group_size": 5},
            r"rules\.1 .*param:shared\.up\.weight: group_size 5 does not divide 32",
        ),
        ({"select": "op:aten.mm"}, "only param:, input:, module:, grad: selectors"),
        ({"dynamic": True, "observer": "ema_abs_max"}, "no history"),
    ],
)
def test_a_bad_rule_is_named_with_its_tensor(rule, message, device):
    rules = [{"select": "input:head"}, {"select": "param:*.up.weight", **rule}]
    with pytest.raises(opwatch.ConfigError, match=message):
        watched(config_of(*rules), Net().to(device), data(1, device))


def test_rules_that_do_not_do_what_they_say_are_warned_of():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16), seeded(3, 2, 8)
    config = config_of(
        {"select": "input:self_attn"},
        {"select": "input:.#0", "rate": 0.5},
        {"select": "input:self_attn#0", "observer": "range_abs_max", "window": 5},
    )
    with opwatch.Monitor(config, layer) as monitor:
        for batch in monitor.batches([x, x]):
            layer(batch, src_mask=torch.zeros(3, 3))
    for event, rule, words in [
        ("quant_mask_selected", 0, "also quantizes input:self_attn#attn_mask"),
        ("quant_option_unused", 1, "sets rate, which its observer, abs_max, does not use"),
        ("quant_rule_unused", 2, "quantized nothing"),
    ]:
        (warning,) = read_events(monitor.run_dir, event)
        assert warning["rule"] == rule and words in warning["message"]


def test_a_run_that_ends_before_the_start_step_is_warned_of():
    _, monitor = watched(config_of({"select": "param:*"}, start_step=2), Net(), data(2))
    (warning,) = read_events(monitor.run_dir, "quant_not_started")
    assert "start_step 2" in warning["message"]


def test_the_shipped_config_trains_under_autocast(device):
    model = Net().to(device)
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        losses, monitor = watched(ROOT / "configs/fake_quant.yaml", model, data(1, device) * 5)
    assert losses[-1] < losses[0]
    assert min(float(e["snr_db"]) for e in read_events(monitor.run_dir, "quant_stats")) > 30


@pytest.mark.gpu
def test_the_host_does_not_wait():
    model, batches = Net().cuda(), data(4, "cuda")
    rules = [{"select": "param:*.weight", "axis": 0}, {"select": "input:*", **AVERAGE}]
    optimizer = sgd(model)
    with opwatch.Monitor(config_of(*rules, every_steps=1), model, optimizer) as monitor:
        torch.cuda.set_sync_debug_mode("error")
        try:
            train(model, optimizer, monitor.batches(batches))
            assert monitor.plugin("fake_quant").state_dict()["states"].is_cuda
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert {event["step"] for event in read_events(monitor.run_dir, "quant_stats")} == {0, 1, 2, 3}
