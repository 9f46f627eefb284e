"""What the monitor keeps must work whichever mode the loop was in when it was made."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import opwatch
from helpers.probes import learn, monitor_with, numbered_batches, plugin_that, small_run
from helpers.support import read_events
from opwatch_plugins.fake_quant import FakeQuantizer

MODES = {
    "inference": lambda device: torch.inference_mode(),
    "no_grad": lambda device: torch.no_grad(),
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "meta": lambda device: torch.device("meta"),
    "own_device": lambda device: device,
}
RULES = [{"select": "param:*weight"}, {"select": "input:0", "observer": "ema_abs_max"}]


def with_buffers(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("check", ["replay", "every_op"])
@pytest.mark.parametrize("mode", MODES)
def test_training_after_a_validation_that_came_first(device, mode, check):
    plugins = {
        "nan_check": {"mode": check, "action": "skip"},
        "fake_quant": {"rules": RULES, "every_steps": 1, "apply": False},
        "tensor_stats": {"select": ["module:*"], "evaluation": True, "histogram": True},
        "dump": {"fields": {"y": "module:."}, "evaluation": True},
    }
    (model, optimizer), (plain, its_optimizer) = with_buffers(device), with_buffers(device)
    data = [batch["x"].to(device) for batch in numbered_batches(3)]
    bad = data[0] * torch.nan
    with opwatch.Monitor({"plugins": plugins}, model, optimizer) as monitor:
        with MODES[mode](device):
            for x in monitor.batches(data, training=False):
                model.eval()(x)
            monitor.load_state_dict(monitor.state_dict())
        for x in monitor.batches([data[0], bad, *data[1:]]):
            learn(model.train(), optimizer, x)
    for x in data:
        learn(plain, its_optimizer, x)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert [event["step"] for event in read_events(monitor.run_dir, "nonfinite")] == [1]


@pytest.mark.parametrize("cap", [{}, {"memory_mb": 8}], ids=["uncapped", "capped"])
def test_a_plugins_memory_outlives_inference_mode(device, cap):
    contexts = []
    with monitor_with({"probe": plugin_that(contexts.append)}, config={"device": cap}):
        with torch.inference_mode():
            kept = contexts[0].empty((2,), torch.float32, device, "a sum").zero_()
            assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
        assert kept.add_(1).tolist() == [1, 1]


def test_a_step_whose_first_call_is_a_teachers_under_inference_mode(device):
    (model, optimizer), (teacher, _) = with_buffers(device), with_buffers(device)
    plugins = {"nan_check": {"action": "skip"}, "fake_quant": {"rules": RULES, "every_steps": 1}}
    with opwatch.Monitor({"plugins": plugins}, [model, teacher], optimizer) as monitor:
        for batch in monitor.batches(numbered_batches(2)):
            with torch.inference_mode():
                teacher.eval()(batch["x"].to(device))
            learn(model, optimizer, batch["x"].to(device))
    stats = read_events(monitor.run_dir, "quant_stats")
    assert [event["calls"] for event in stats if event["name"] == "input:0"] == [2, 2]


def test_a_batch_that_was_fetched_under_inference_mode_can_be_replayed(device):
    model, optimizer = small_run(device)
    x = torch.randn(3, 4, device=device)
    config = {"plugins": {"nan_check": {"mode": "replay"}}}
    monitor = opwatch.Monitor(config, model, optimizer)
    with pytest.raises(opwatch.NonFiniteError) as caught, monitor:
        batches = monitor.batches([x])
        for _ in range(2):
            with torch.inference_mode():
                batch = next(batches)
            optimizer.zero_grad()
            (model(batch).abs() + 1).neg().sqrt().sum().backward()
            optimizer.step()
    assert caught.value.finding.op == "aten.sqrt"


def test_state_that_is_put_back_under_inference_mode_can_be_changed():
    class Skipper:
        def __init__(self, config, context):
            self.count = torch.zeros(())

        @opwatch.hookimpl
        def before_update(self, step):
            self.count += 1
            if step.index == 0:
                step.skip()

        @opwatch.hookimpl
        def state_dict(self):
            return {"count": self.count}

        @opwatch.hookimpl
        def load_state_dict(self, state):
            self.count = state["count"]

    model = nn.Linear(4, 1)
    with monitor_with({"skipper": Skipper}, model) as monitor:
        batches = monitor.batches(numbered_batches(2))
        for mode in (nullcontext, torch.inference_mode):
            with mode():  # without an optimizer, the next fetch ends the step
                batch = next(batches)
            model(batch["x"]).sum().backward()
    assert monitor.plugin("skipper").count == 1


def test_a_quantizer_that_was_loaded_under_inference_mode_trains(device):
    trained, loaded = (FakeQuantizer(observer="ema_abs_max", rate=0.5).to(device) for _ in "ab")
    trained(torch.ones(2, device=device))
    with torch.inference_mode():
        loaded.load_state_dict(trained.state_dict())
    loaded(torch.full((2,), 3.0, device=device))
    assert loaded.scale == 2


def test_a_dry_run_on_the_meta_device_moves_no_observer():
    model, optimizer = with_buffers("cpu")
    with opwatch.Monitor({"plugins": {"fake_quant": {"rules": RULES}}}) as monitor:
        learn(model, optimizer, torch.randn(3, 4))
        before = monitor.state_dict()["plugins"]["fake_quant"]["states"]
        with torch.device("meta"):
            assert nn.Sequential(nn.Linear(4, 2))(torch.ones(3, 4)).shape == (3, 2)
        assert torch.equal(monitor.state_dict()["plugins"]["fake_quant"]["states"], before)
