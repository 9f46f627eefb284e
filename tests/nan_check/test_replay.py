"""What only `mode: replay` does, and what `skip` cannot do."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import opwatch
from helpers.checking import MODES, Regressor, checked, finding_of, logged, poisoned_batches
from helpers.probes import line_of, monitor_with

IDS = {"sample_id": "id"}


def stepper(model, loss_of=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        optimizer.zero_grad()
        (loss_of(batch) if loss_of else model(batch["x"], batch["y"])).backward()
        optimizer.step()

    return step


def test_only_the_second_run_of_a_bad_step_has_a_dispatch_mode(device):
    model, modes = Regressor().to(device), []
    model.register_forward_hook(lambda *_: modes.append(len(_get_current_dispatch_mode_stack())))
    finding_of(checked(mode="replay", action="skip"), stepper(model), poisoned_batches(device, 2))
    assert modes == [0, 0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_a_fault_in_the_loops_own_code(action, device):
    model = nn.Linear(4, 1).to(device)

    def loss_of(batch):
        return (model(batch["x"]) * (batch["x"][:, 2:3] + 50).sqrt()).mean()

    monitor = checked(mode="replay", action=action, config=IDS)
    finding_of(monitor, stepper(model, loss_of), poisoned_batches(device, 2))
    [event] = logged(monitor)
    assert (event["op"], event["source"]) == ("aten.sqrt", line_of(loss_of, "sqrt"))
    assert (event["step"], event["samples"], event["whole_batch"]) == (2, [21], False)
    assert event["damage"] == ["loss", "param_grad:weight", "param_grad:bias"]


def test_a_fault_in_a_model_whose_loss_is_computed_outside_it():
    model = nn.Sequential(Regressor.Squash(), nn.Linear(4, 1))
    monitor = checked(mode="replay", action="skip", config=IDS)
    finding_of(monitor, stepper(model, lambda b: model(b["x"]).mean()), poisoned_batches("cpu", 2))
    assert [(e["op"], e["samples"]) for e in logged(monitor)] == [("aten.log", [21])]


class Flaky(nn.Module):
    def __init__(self, *bad_calls):
        super().__init__()
        self.linear, self.calls, self.bad_calls = nn.Linear(4, 1), itertools.count(), bad_calls

    def forward(self, x, y):
        return (self.linear(x) - y).square().mean() / (next(self.calls) not in self.bad_calls)


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_a_clean_rerun_says_so_and_arms_every_op(action, device):
    monitor = checked(mode="replay", action=action)
    finding_of(monitor, stepper(Flaky(1, 4).to(device)), poisoned_batches(device))
    first, *later = logged(monitor)
    assert (first["step"], first["op"], first["action"]) == (1, None, action)
    assert "came out clean" in first["note"]
    assert ("hardware fault" if device.type == "cpu" else "nondeterministic") in first["note"]
    assert [(e["step"], e["op"]) for e in later] == [(3, "aten.div")] * (action == "skip")


def test_a_clean_rerun_of_compiled_dropout_proves_little():
    def backend(graph, inputs):
        calls = itertools.count()
        return lambda *args: [out / (next(calls) != 2) for out in graph(*args)]

    torch.compiler.reset()
    model = torch.compile(Regressor(), backend=backend)
    finding = finding_of(checked(mode="replay"), stepper(model), poisoned_batches("cpu"))
    assert "other dropout masks" in finding.note and "hardware" not in finding.note


def test_the_rerun_draws_the_same_random_numbers(device):
    class Noisy(nn.Linear):
        def forward(self, x, y):
            return super().forward(x).mean() / (torch.rand((), device=x.device) > 0.2)

    found = []
    for mode, action in ("every_op", "raise"), ("replay", "raise"), ("replay", "warn"):
        torch.manual_seed(0)
        monitor = checked(mode=mode, action=action)
        finding_of(monitor, stepper(Noisy(4, 1).to(device)), poisoned_batches(device, count=40))
        found.append((logged(monitor)[0]["step"], logged(monitor)[0]["op"]))
    assert found == [(found[0][0], "aten.div")] * 3


@pytest.mark.parametrize("ending", ["break", "error"])
def test_a_loop_that_ends_before_the_second_run_loses_no_finding(ending):
    step, monitor = stepper(Regressor()), checked(mode="replay")
    with pytest.raises(KeyError if ending == "error" else opwatch.NonFiniteError), monitor:
        for number, batch in enumerate(monitor.batches(poisoned_batches("cpu", 2))):
            step(batch)
            if number == 2 and ending == "error":
                raise KeyError
            if number == 2:
                break
    [event] = logged(monitor)
    assert (event["step"], event["op"]) == (2, None) and "the loop ended" in event["note"]


def test_a_loop_that_overwrites_its_batch_gets_it_back_as_it_was():
    model = Regressor()

    def loss_of(batch):
        return model(batch.pop("x").mul_(2), batch["y"])

    batches = poisoned_batches("cpu")
    batches[2]["x"][:, 0] = torch.tensor([-20, -30, 0])  # doubled twice, two would be bad
    finding = finding_of(checked(mode="replay"), stepper(model, loss_of), batches)
    assert (finding.op, finding.samples) == ("aten.log", [1])


def overflowing_state(device):
    """The gradient of step 1 is finite, but its square is not."""
    model = nn.Linear(1, 1, bias=False).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    inputs = torch.tensor([[1.0], [1e30]], device=device)
    return optimizer, stepper(model, lambda i: model(inputs[int(i == 1)]).sum(), optimizer)


@pytest.mark.parametrize("mode", MODES)
def test_optimizer_state_is_checked_every_hundred_steps(mode, device):
    _, step = overflowing_state(device)
    finding = finding_of(checked(mode=mode, action="skip"), step, range(300))
    assert (finding.phase, finding.tensor, finding.kind) == ("optimizer", "weight", "inf")
    assert finding.damage == ["state:weight.exp_avg_sq"]
    assert finding.step == (100 if mode == "replay" else 1)


def test_bad_optimizer_state_is_not_saved(device):
    optimizer, step = overflowing_state(device)
    with pytest.raises(KeyError), checked(mode="replay"):
        step(0), optimizer.state_dict(), step(1)
        with pytest.raises(opwatch.NonFiniteError, match=r"weight\.exp_avg_sq"):
            optimizer.state_dict()
        raise KeyError


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_parameter_cannot_be_skipped(mode, device):
    model = Regressor().to(device)
    inner = stepper(model)

    def step(batch):
        if batch["id"][0] == 30:
            model.head.weight.data[0, 5] = torch.nan
        inner(batch)

    finding = finding_of(checked(mode=mode, action="skip"), step, poisoned_batches(device))
    assert (finding.step, finding.phase, finding.action) == (3, "input", "raise")
    assert (finding.tensor, finding.module, finding.indices) == ("head.weight", "head", [[0, 5]])


@pytest.mark.parametrize("mode", MODES)
def test_too_many_skips_in_a_row_raise(mode):
    monitor = checked(mode=mode, action="skip", max_skips=2)
    batches = poisoned_batches("cpu", 0, 1, 3, 4, 5)
    finding = finding_of(monitor, stepper(Regressor()), batches)
    assert finding.step == 5 and "max_skips" in finding.note
    assert [event["action"] for event in logged(monitor)] == ["skip"] * 4 + ["raise"]


@pytest.mark.parametrize("mode", MODES)
def test_a_skip_takes_back_plugin_state_and_logs_nothing_twice(mode):
    class Counter:
        def __init__(self, config, context):
            self.seen = 0

        @opwatch.hookimpl
        def on_batch(self, batch):
            self.seen += batch.size

        @opwatch.hookimpl
        def state_dict(self):
            return {"seen": self.seen}

        @opwatch.hookimpl
        def load_state_dict(self, state):
            self.seen = state["seen"]

    config = {"plugins": {"nan_check": {"mode": mode, "action": "skip"}}}
    monitor = monitor_with({"counter": Counter}, config=config)
    finding_of(monitor, stepper(Regressor()), poisoned_batches("cpu", 2))
    assert monitor.plugin("counter").seen == 15


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_that_no_scale_cures(mode, fused, device):
    class Steep(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * 1e30 * 1e30)

    model = nn.Linear(4, 1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0)

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(Steep.apply(model(batch["x"])).mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    finding = finding_of(checked(mode=mode), step, poisoned_batches(device, count=20))
    assert (finding.step, finding.op, finding.cause) == (8, "aten.mul", "float32 overflow")
