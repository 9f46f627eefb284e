"""fake_quant beside nan_check, which traces, reruns and skips steps."""

import pytest
import torch
from torch import nn

import opwatch
from helpers.checking import MODES, logged
from helpers.quantizing import Net, assert_same_bits, config_of, data, sgd, train, watched
from helpers.support import read_events
from opwatch_plugins.fake_quant import FakeQuantizer

EMA = {"observer": "ema_abs_max", "rate": 0.5}
RULES = [
    {"select": "param:*.weight", "bits": 4, "axis": 0, **EMA},
    {"select": "input:*", "observer": "range_abs_max", "window": 2, "zero_clipped_grad": True},
    {"select": "module:*.up", "format": "nvfp4"},
    {"select": "grad:*", "format": "fp8_e5m2", **EMA},
]
# Each is what to do with the first feature, and the finding when that is zero.
FAULTS = {
    "nan": (lambda h, x: h + x / x, ("forward", "aten.div", "nan")),
    "inf": (lambda h, x: h + x.abs().log(), ("forward", "aten.log", "inf")),
    "backward": (lambda h, x: h + (h * x).abs().sqrt(), ("backward", "aten.div", "inf")),
}


class Faulty(nn.Module):
    def __init__(self, fault="nan", quantizer=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.quantizer, self.fault = nn.Linear(32, 32), quantizer(), FAULTS[fault][0]
        self.net = Net()

    def forward(self, x):
        return self.net(self.quantizer(self.fault(self.before(x), x[:, :1])))


def with_check(mode, **options):
    checks = {"nan_check": {"mode": mode, **options}} if mode else {}
    return config_of(*RULES, plugins=checks, every_steps=1)


def spoiled(device):
    batches = data(5, device)
    batches[2] = batches[2] * 3  # an observer that kept this batch would show it
    batches[2][1, 0] = 0
    return batches


def states_of(monitor):
    return monitor.plugin("fake_quant").state_dict()["states"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mode", MODES)
def test_the_origin_is_found_through_the_quantizers(mode, fault, device):
    with pytest.raises(opwatch.NonFiniteError) as caught:
        watched(with_check(mode), Faulty(fault).to(device), spoiled(device))
    finding = caught.value.finding
    assert (finding.step, finding.phase, finding.op, finding.kind) == (2, *FAULTS[fault][1])


@pytest.mark.parametrize("mode", MODES)
def test_the_origin_is_found_through_a_quantizer_module(mode, device):
    model = Faulty("inf", lambda: FakeQuantizer(axis=1, **EMA)).to(device)
    with pytest.raises(opwatch.NonFiniteError) as caught:
        watched({"plugins": {"nan_check": {"mode": mode}}}, model, spoiled(device))
    assert (caught.value.finding.step, caught.value.finding.op) == (2, "aten.log")
    assert model.quantizer.scale.isfinite().all()


@pytest.mark.parametrize("options", [{"mode": "every_op", "strict": True}, {"mode": "replay"}])
def test_checking_a_healthy_run_changes_nothing(options, device):
    def model():  # zeros make the reference divide by zero, which is no birth
        return nn.Sequential(FakeQuantizer(format="fp8_e4m3"), Net()).to(device)

    batches = [torch.zeros(4, 32, device=device), *data(2, device)]
    expected, alone = watched(with_check(None), model(), batches)
    losses, monitor = watched(with_check(**options), model(), batches)
    assert_same_bits(losses, expected)
    assert states_of(monitor).equal(states_of(alone)) and not logged(monitor)


@pytest.mark.parametrize("mode", MODES)
def test_a_skipped_step_leaves_no_trace_in_any_observer(mode, device):
    def model():
        return Faulty(quantizer=lambda: FakeQuantizer(**EMA)).to(device)

    batches, skipping, spared = spoiled(device), model(), model()
    losses, monitor = watched(with_check(mode, action="skip"), skipping, batches)
    expected, alone = watched(with_check(None), spared, batches[:2] + batches[3:])
    assert_same_bits(losses[[0, 1, 3, 4]], expected)
    assert states_of(monitor).equal(states_of(alone))
    assert skipping.quantizer.state.equal(spared.quantizer.state)
    assert [event["op"] for event in logged(monitor)] == ["aten.div"]


def test_a_rerun_observes_once_and_reports_once(device):
    def run(mode):
        model = Faulty().to(device)
        optimizer = sgd(model)
        with opwatch.Monitor(with_check(mode, action="warn"), model, optimizer) as monitor:
            train(model, optimizer, monitor.batches(spoiled(device)[:3]))
        stats = read_events(monitor.run_dir, "quant_stats")
        return monitor, [(e["step"], e["name"], e["calls"], e["scale"]) for e in stats]

    (monitor, stats), (alone, expected) = run("replay"), run(None)
    assert logged(monitor)[0]["op"] == "aten.div"
    assert states_of(monitor).equal(states_of(alone)) and stats == expected
