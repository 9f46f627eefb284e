"""`sweep`: what it measures, and that the run does not notice it."""

import copy
import weakref

import pytest
import torch
from torch import nn

import opwatch
from helpers.checking import MODES
from helpers.quantizing import Net, assert_same_bits, config_of, data, sgd, train, watched
from helpers.support import read_events
from opwatch_plugins.fake_quant import FakeQuantizer

WEIGHTS = {"select": "param:*.weight", "bits": 3, "axis": 0}
INPUTS = {"select": "input:*.down", "bits": 4, "observer": "ema_abs_max"}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.net.head = nn.Linear(32, 5)

    def forward(self, x, attention_mask=None):
        logits = self.net(x)
        return {"hidden": x, "logits": logits, "loss": logits.logsumexp(-1).mean()}


def swept(monitor):
    return {event["name"]: event for event in read_events(monitor.run_dir, "quant_sweep")}


def evaluate(config, model, batches, training=False, **kwargs):
    with opwatch.Monitor(config, model) as monitor, torch.inference_mode():
        for x in monitor.batches(batches, training=training):
            model(x, **kwargs)
    return monitor


def by_hand(model, name, x, rows=slice(None)):
    changed, (kind, path) = copy.deepcopy(model), name.split(":")
    if kind == "param":
        weight = changed.get_parameter(path)
        weight.data = FakeQuantizer(3, axis=0)(weight.data)
    else:
        changed.get_submodule(path).register_forward_pre_hook(lambda _, x: FakeQuantizer(4)(*x))
    before, after = model(x), changed(x)
    p, q = (each["logits"][rows].double() for each in (before, after))
    kl = (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1).mean()
    error = (p - q).square().sum() / p.square().sum()
    return torch.stack([kl, error, after["loss"] - before["loss"]])


@pytest.mark.parametrize("training", [False, None])
@pytest.mark.parametrize("apply", [True, False])
def test_each_tensor_is_measured_alone_in_a_script_that_only_evaluates(apply, training, device):
    model, batches, calls = Classifier().to(device).eval(), data(4, device), []
    counting = model.register_forward_hook(lambda *_: calls.append(1))
    inputs = INPUTS | {"observer": "abs_max", "dynamic": True}
    config = config_of(WEIGHTS, inputs, {"select": "grad:*"}, sweep={"batches": 3}, apply=apply)
    monitor = evaluate(config, model, batches, training)
    counting.remove()
    events, (end,) = swept(monitor), read_events(monitor.run_dir, "quant_sweep_end")
    assert len(events) == 5 and end["forward_passes"] == len(calls) - 4 == 3 * (5 + 1)
    assert end["rules"][0] == WEIGHTS and events["param:net.first.weight"]["elements"] == 1024
    for name, event in events.items():
        expected = torch.stack([by_hand(model, name, x) for x in batches[:3]]).mean(0).tolist()
        measured = [event[key] for key in ("kl", "output_error", "loss_change")]
        assert measured == pytest.approx(expected, rel=1e-3, abs=1e-7) and event["batches"] == 3


def test_masked_logits_are_no_harm():
    model, (x,) = Classifier(), data(1)
    model.net.head.bias.data[0] = -torch.inf
    events = swept(evaluate(config_of(WEIGHTS, sweep=True), model, [x]))
    model.net.head.bias.data[0] = -1e4
    for name, event in events.items():
        assert event["kl"] == pytest.approx(by_hand(model, name, x)[0].item(), rel=1e-3)
    assert len(events) == 4


def test_padding_is_left_out_and_a_short_run_is_still_reported():
    model, (x,), mask = Classifier(), data(1), torch.tensor([1, 1, 0, 0])
    events = swept(evaluate(config_of(WEIGHTS, sweep=True), model, [x], attention_mask=mask))
    expected = by_hand(model, name := "param:net.first.weight", x, slice(2))
    assert events[name]["kl"] == pytest.approx(expected[0].item(), rel=1e-3)


@pytest.mark.parametrize("logits", [None, True])
def test_a_bare_tensor_has_logits_only_if_the_config_says_so(logits):
    config = config_of(WEIGHTS | {"select": "param:weight"}, sweep={"logits": logits})
    (event,) = swept(evaluate(config, nn.Linear(32, 5), data(2))).values()
    assert event["loss_change"] is None and event["output_error"] > 0
    assert (event["kl"] is None) == (logits is None)


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.net, self.norm, self.quantizer = Net(), nn.BatchNorm1d(32), FakeQuantizer()
        self.generator, self.calls = torch.Generator().manual_seed(0), 0

    def forward(self, x):
        self.calls += 1
        x = x.mul_(self.calls) + torch.rand(32, generator=self.generator).to(x.device)
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.net(self.quantizer(nn.functional.dropout(self.norm(x)))).float()


def test_neither_the_loop_nor_another_plugin_notices(device):
    results = []
    for sweep in False, True:
        others = {
            "nan_check": {"mode": "every_op"},
            "tensor_stats": {"select": ["module:*", "op:aten.mm"], "every_steps": 1},
            "second": {"use": "fake_quant", "rules": [INPUTS | {"rounding": "stochastic"}]},
        }
        model = Restless().to(device)
        config = config_of(WEIGHTS, INPUTS, sweep=sweep, plugins=others, every_steps=1)
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            losses, monitor = watched(config, model, data(3, device))
        keys = ("event", "step", "name", "call", "calls", "mean", "loss")
        events = [e for e in read_events(monitor.run_dir) if "sweep" not in e["event"]]
        records = sorted(str([event.get(key) for key in keys]) for event in events)
        states = [
            each["states"] for each in monitor.state_dict()["plugins"].values() if "states" in each
        ]
        results.append((records, [losses, model.state_dict(), states, torch.get_rng_state()]))
    assert len(swept(monitor)) == 6 and results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


def test_dropout_is_not_taken_for_harm():
    _, monitor = watched(config_of(WEIGHTS | {"bits": 16}, sweep=True), Restless(), data(2))
    assert max(event["output_error"] for event in swept(monitor).values()) < 1e-3


def test_outputs_do_not_pile_up():
    model, alive, most = Classifier(), weakref.WeakSet(), []
    model.net.register_forward_hook(lambda _, __, out: alive.add(out) or most.append(len(alive)))
    evaluate(config_of({"select": "param:*"}, sweep=True), model, data(2))
    assert len(most) == 20 and max(most) <= 2


def test_it_waits_for_start_step_and_for_lazy_weights():
    model = nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 1))
    assert len(swept(evaluate(config_of(WEIGHTS, sweep=True), model, data(3)))) == 2
    _, monitor = watched(config_of(WEIGHTS, sweep=True, start_step=2), Net(), data(5))
    assert {event["step"] for event in swept(monitor).values()} == {3}


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_with_a_nan_is_left_out(mode):
    batches = data(4)
    batches[0][0, 0] = torch.nan
    check = {"nan_check": {"mode": mode, "action": "skip"}}
    _, monitor = watched(config_of(WEIGHTS, sweep=True, plugins=check), Net(), batches)
    assert [event["batches"] for event in swept(monitor).values()] == [1] * 4
    assert len(read_events(monitor.run_dir, "quant_sweep_incomplete")) == 1


def test_a_model_that_refuses_is_a_warning_and_a_wrong_rule_an_error():
    def refuse(*_):
        assert torch.is_grad_enabled(), "needs gradients"

    model, plain = Net(), Net()
    model.head.register_forward_hook(refuse)
    losses, monitor = watched(config_of(WEIGHTS, sweep=True, apply=False), model, data(3))
    assert_same_bits(losses, train(plain, sgd(plain), data(3)))
    (warning,) = read_events(monitor.run_dir, "quant_sweep_incomplete")
    assert "needs gradients" in warning["message"]
    with pytest.raises(opwatch.ConfigError, match=r"cannot quantize param:first.weight: axis 2"):
        watched(config_of(WEIGHTS | {"axis": 2}, sweep=True), Net(), data(1))


def test_generating_with_a_cache_of_keys_and_values(capsys):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=1)).eval()
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(prompt := torch.arange(5)[None], **options)
    config = config_of({"select": "param:*.c_*.weight"}, sweep={"batches": 3}, apply=False)
    with opwatch.Monitor(config, model) as monitor:
        assert_same_bits(
            *(torch.cat(e.logits) for e in (model.generate(prompt, **options), expected))
        )
    events = swept(monitor).values()
    assert [(event["batches"], event["kl"] > 0) for event in events] == [(3, True)] * 4
    assert "sweeping batch 3 of 3" in capsys.readouterr().err
