"""Loops as people write them, each with one poisoned sample."""

import copy
import gc

import pytest
import torch
from torch import nn

import opwatch
from helpers.checking import (
    MODES,
    Regressor,
    checked,
    finding_of,
    logged,
    poisoned_batches,
    same_state,
)
from helpers.probes import line_of
from helpers.support import read_events
from opwatch.plugin import Finding

IDS = {"sample_id": "id"}
both_modes = pytest.mark.parametrize("mode", MODES)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def plain(model, batches, optimizer=None):
    optimizer = optimizer or adam(model)
    for batch in batches:
        optimizer.zero_grad()
        model(batch["x"], batch["y"]).backward()
        optimizer.step()
    return [optimizer]


def fused(model, batches):
    return plain(model, batches, torch.optim.AdamW(model.parameters(), lr=0.01, fused=True))


def fused_momentum(model, batches):
    return plain(model, batches, torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True))


def clipping(model, batches):
    optimizer = adam(model)
    for batch in batches:
        model(batch["x"], batch["y"]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return [optimizer]


def two_optimizers(model, batches):
    optimizers = [adam(model.body), torch.optim.SGD(model.head.parameters(), 0.01, 0.9)]
    for batch in batches:
        model.zero_grad()
        model(batch["x"], batch["y"]).backward()
        for optimizer in optimizers:
            optimizer.step()
    return optimizers


def closure(model, batches, optimizer=None):
    optimizer = optimizer or adam(model)
    for batch in batches:

        def evaluate(batch=batch):
            optimizer.zero_grad()
            loss = model(batch["x"], batch["y"])
            loss.backward()
            return loss

        optimizer.step(evaluate)
    return [optimizer]


def lbfgs(model, batches):
    return closure(model, batches, torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3))


def by_hand(model, batches):
    for batch in batches:
        model.zero_grad()
        model(batch["x"], batch["y"]).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
    return []


LOOPS = [plain, fused, fused_momentum, clipping, two_optimizers, closure, lbfgs, by_hand]


def assert_names_the_poison(finding, step=2, sample=21):
    assert (finding.step, finding.op, finding.module) == (step, "aten.log", "squash")
    assert finding.source == line_of(Regressor, "# the fault")
    assert (finding.samples, finding.whole_batch) == ([sample], False)


@both_modes
@pytest.mark.parametrize("loop", LOOPS)
def test_raise_stops_before_the_weights_change(loop, mode, device):
    model, batches = Regressor().to(device), poisoned_batches(device, 2)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    loop(twin, batches[:2])
    torch.manual_seed(1)
    with (
        pytest.raises(opwatch.NonFiniteError) as raised,
        checked(model, mode=mode, config=IDS) as monitor,
    ):
        loop(model, monitor.batches(batches))
    assert_names_the_poison(raised.value.finding)
    assert same_state(list(model.parameters()), list(twin.parameters()))
    assert torch.ones(2, device=device).sum() == 2  # the CUDA context lives


@both_modes
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("loop", LOOPS)
def test_skip_ends_as_if_the_batch_had_never_come(loop, bad, mode, device):
    model, batches = Regressor().to(device), poisoned_batches(device, bad)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = loop(twin, batches[:bad] + batches[bad + 1 :])
    torch.manual_seed(1)
    with checked(model, mode=mode, action="skip", config=IDS) as monitor:
        optimizers = loop(model, monitor.batches(batches))
    assert same_state([model, *optimizers], [twin, *expected])
    [event] = logged(monitor)
    assert_names_the_poison(Finding.from_dict(event), bad, 10 * bad + 1)
    skipped = [each["skipped"] for each in read_events(monitor.run_dir, "step")]
    assert skipped == [number == bad for number in range(len(batches))]


@both_modes
@pytest.mark.parametrize("loop", LOOPS)
def test_watching_changes_nothing(loop, mode, device):
    model, batches = Regressor().to(device), poisoned_batches(device)
    twin = copy.deepcopy(model)
    losses = {model: [], twin: []}
    for each in losses:
        each.register_forward_hook(lambda module, _, loss: losses[module].append(loss.detach()))
    torch.manual_seed(1)
    expected = [twin, *loop(twin, batches), torch.rand(3), torch.rand(3, device=device)]
    torch.manual_seed(1)
    with checked(model, mode=mode) as monitor:
        optimizers = loop(model, monitor.batches(batches))
    assert same_state([model, *optimizers, torch.rand(3), torch.rand(3, device=device)], expected)
    assert same_state(losses[model], losses[twin])


@both_modes
@pytest.mark.parametrize("action", ["raise", "skip", "warn"])
def test_accumulation_with_a_scheduler(action, mode, device):
    model, seen = Regressor().to(device), []
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def step(batch):
        seen.append(int(batch["id"][0]) // 10)
        (model(batch["x"], batch["y"]) / 2).backward()
        if len(seen) % 2 == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    monitor = checked(model, optimizer, mode=mode, action=action, config=IDS)
    finding_of(monitor, step, poisoned_batches(device, 3))
    [event] = logged(monitor)
    assert_names_the_poison(Finding.from_dict(event), 1, 31)
    assert event["batch"] == 1
    again = [2, 3] if mode == "replay" else []
    assert seen == ([0, 1, 2, 3, *again] if action == "raise" else [0, 1, 2, 3, 4, 5])


@both_modes
@pytest.mark.parametrize("after_backward", [False, True])
def test_a_loop_that_skips_bad_steps_itself(after_backward, mode, device):
    model = Regressor(norm=False).to(device)
    optimizer = adam(model)

    def step(batch):
        loss = model(batch["x"], batch["y"])
        if loss.isfinite() or after_backward:
            loss.backward()
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()

    monitor = checked(model, optimizer, mode=mode, config=IDS)
    assert finding_of(monitor, step, poisoned_batches(device, 2)) is None
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert [(e["level"], e["step"]) for e in logged(monitor)] == [("warning", 2)] * after_backward


@both_modes
@pytest.mark.parametrize("action", ["raise", "skip"])
def test_a_loop_without_a_loader_that_fetches_between_forward_and_backward(action, mode, device):
    model, batches = Regressor().to(device), iter(poisoned_batches(device, 2))
    optimizer = adam(model)

    def train():
        batch = next(batches)
        for _ in range(4):
            loss = model(batch["x"], batch["y"])
            batch = next(batches)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    monitor = checked(mode=mode, action=action)
    try:
        with monitor:
            train()
    except opwatch.NonFiniteError:
        assert action == "raise"
    [event] = logged(monitor)
    assert_names_the_poison(Finding.from_dict(event), sample=1)
    assert event["action"] == action


@both_modes
def test_a_second_optimizer_with_a_backward_of_its_own(mode):
    first, second = Regressor(norm=False), Regressor(norm=False)
    optimizers = [adam(first), adam(second)]

    def step(batch):
        for model, optimizer, x in zip(
            (first, second), optimizers, (batch["x"].abs(), batch["x"]), strict=True
        ):
            optimizer.zero_grad()
            model(x, batch["y"]).backward()
            optimizer.step()

    monitor = checked([first, second], optimizers, mode=mode, config=IDS)
    finding = finding_of(monitor, step, poisoned_batches("cpu", 2))
    assert finding.step == 2
    assert all(parameter.isfinite().all() for parameter in second.parameters())
    assert_names_the_poison(finding)


@both_modes
def test_an_optimizer_that_updates_during_backward(mode, request):
    request.addfinalizer(gc.collect)

    def run(action):
        model = Regressor()
        for parameter in model.parameters():
            optimizer = torch.optim.SGD([parameter], 0.01)
            hook = parameter.register_post_accumulate_grad_hook(
                lambda _, optimizer=optimizer: optimizer.step() or optimizer.zero_grad()
            )
            request.addfinalizer(hook.remove)  # Later monitors would find the optimizer alive.
        monitor = checked(model, mode=mode, action=action, config=IDS)
        batches = poisoned_batches("cpu", 2)
        return model, finding_of(monitor, lambda b: model(b["x"], b["y"]).backward(), batches)

    model, finding = run("raise")
    assert (finding.step, finding.op) == (2, "aten.log" if mode == "every_op" else None)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    with pytest.raises(opwatch.ConfigError, match="updates during backward"):
        run("skip")


@both_modes
def test_a_compiled_model_is_still_compiled_afterwards(mode):
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(graph) or graph(*args)

    torch.compiler.reset()
    model = torch.compile(Regressor(), backend=backend, fullgraph=True)
    with checked(mode=mode, action="skip", config=IDS) as monitor:
        plain(model, monitor.batches(poisoned_batches("cpu", 2)))
    assert_names_the_poison(Finding.from_dict(*logged(monitor)))
    assert runs == runs[:1] * (6 if mode == "replay" else 0)
    runs.clear()
    plain(model, poisoned_batches("cpu")[:1])
    assert len(runs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("action", ["raise", "skip"])
def test_a_model_under_cuda_graphs(action):
    torch.compiler.reset()
    model = torch.compile(Regressor().cuda(), backend="cudagraphs")
    monitor = checked(mode="replay", action=action, config=IDS)
    try:
        with monitor:
            fused(model, monitor.batches(poisoned_batches("cuda", 4)))
    except opwatch.NonFiniteError:
        assert action == "raise"
    assert_names_the_poison(Finding.from_dict(*logged(monitor)), 4, 41)
