"""Loops that stray from forward, backward, step."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import opwatch
from helpers.checking import MODES, Regressor, checked, finding_of, logged, poisoned_batches
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events

IDS = {"sample_id": "id"}
both_modes = pytest.mark.parametrize("mode", MODES)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def learn(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def summary(monitor):
    return [(e["action"], e["step"], e["op"], e["samples"]) for e in logged(monitor)]


def scaled_in_advance(scaler, model, loss):
    first, second = scaler.scale(loss), scaler.scale(loss / 2)
    first.backward(retain_graph=True)
    second.backward()
    return True


def gradient_penalty(scaler, model, loss):
    scaled = torch.autograd.grad(scaler.scale(loss), list(model.parameters()), create_graph=True)
    penalty = sum((each / scaler.get_scale()).square().sum() for each in scaled).sqrt()
    scaler.scale(loss + penalty).backward()
    return True


def looks_at_the_norm(scaler, model, loss):
    scaler.scale(loss).backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 1e9).isfinite()


@both_modes
@pytest.mark.parametrize("backward", [scaled_in_advance, gradient_penalty, looks_at_the_norm])
def test_the_search_for_a_scale_is_quiet(backward, mode):
    torch.manual_seed(0)
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=2.0**19)
    optimizer = sgd(model)

    def step(batch):
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(model(batch["x"]), batch["y"])
        go_on = backward(scaler, model, loss)
        scaler.unscale_(optimizer)
        if go_on:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    monitor = checked(model, optimizer, mode=mode)
    finding_of(monitor, step, poisoned_batches("cpu", count=8))
    assert scaler.get_scale() < 2.0**18
    assert not logged(monitor)


@both_modes
@pytest.mark.parametrize(
    ("arrange", "inside", "samples"),
    [
        (lambda x: x.flatten(0, 1), False, [22]),
        (lambda x: x[[2, 0, 1]], False, [22]),
        (lambda x: x.transpose(0, 1), False, [22]),
        (lambda x: x.transpose(0, 1), True, [22]),
        (lambda x: x[:, :3].transpose(0, 1).flatten(0, 1), False, [22]),
        (lambda x: torch.cat([x, x.abs()]), False, [22]),
        (lambda x: torch.cat([x.abs(), x]), True, [20, 21, 22]),
        (lambda x: x[[2, 0, 1]] * 2 + 1, False, [22]),
    ],
)
def test_a_rearranged_batch_never_gets_a_wrong_id(arrange, inside, samples, mode):
    model = nn.Sequential(Regressor.Squash(), nn.Linear(4, 1))
    if inside:
        model[0].register_forward_pre_hook(lambda _, args: arrange(args[0]))
    batches = [{"id": torch.arange(3) + 10 * i, "x": torch.randn(3, 6, 4)} for i in range(3)]
    batches[2]["x"][2, 0, 0] = -99
    optimizer = sgd(model)

    def step(batch):
        learn(optimizer, model(batch["x"] if inside else arrange(batch["x"])).mean())

    finding = finding_of(checked(model, optimizer, mode=mode, config=IDS), step, batches)
    assert (finding.samples, finding.whole_batch) == (samples, len(samples) > 1)


@both_modes
def test_a_caught_finding_is_logged_once(mode):
    model = Regressor(norm=False)
    optimizer = sgd(model)

    def step(batch):
        try:
            learn(optimizer, model(batch["x"], batch["y"]))
        except opwatch.NonFiniteError:
            optimizer.zero_grad()

    monitor = checked(model, optimizer, mode=mode, config=IDS)
    assert finding_of(monitor, step, poisoned_batches("cpu", 2, 3)) is None
    assert summary(monitor) == [("raise", 2, "aten.log", [21]), ("raise", 3, "aten.log", [31])]


@both_modes
def test_a_batch_that_the_loop_passes_over_still_ruins_a_buffer(mode):
    model = Regressor()
    optimizer = sgd(model)

    def step(batch):
        if (loss := model(batch["x"], batch["y"])).isfinite():
            learn(optimizer, loss)

    monitor = checked(model, optimizer, mode=mode, config=IDS)
    finding_of(monitor, step, poisoned_batches("cpu", 2))
    assert summary(monitor) == [("raise", 2, "aten.log", [21])]


@both_modes
def test_gradients_set_to_none_count_as_dropped(mode):
    model = Regressor(norm=False)
    optimizer = sgd(model)

    def step(batch):
        loss = model(batch["x"], batch["y"])
        loss.backward()
        if loss.isfinite():
            optimizer.step()
        for parameter in model.parameters():
            parameter.grad = None

    monitor = checked(model, optimizer, mode=mode)
    assert finding_of(monitor, step, poisoned_batches("cpu", 2)) is None
    assert [each[:2] for each in summary(monitor)] == [("warn", 2)]


def test_several_steps_on_one_batch_are_run_again_inside_the_monitor():
    model = Regressor()
    optimizer = sgd(model)

    def step(batch):
        for _ in range(2):
            learn(optimizer, model(batch["x"], batch["y"]))

    monitor = checked(model, optimizer, mode="replay", config=IDS)
    finding_of(monitor, step, poisoned_batches("cpu", 2))
    assert summary(monitor) == [("raise", 4, "aten.log", [21])]


@both_modes
@pytest.mark.parametrize("action", ["raise", "skip"])
def test_weights_that_no_model_or_optimizer_holds(action, mode):
    weight = torch.ones(4, requires_grad=True)

    def step(batch):
        ((batch["x"] + 50).log() * weight).sum().backward()

    monitor = checked(nn.Identity(), mode=mode, action=action)
    assert finding_of(monitor, step, poisoned_batches("cpu", 2)).step == 2
    assert [event["action"] for event in logged(monitor)] == ["raise"]


@both_modes
@pytest.mark.parametrize("by_hand", [False, True])
def test_gradients_from_autograd_grad(by_hand, mode):
    model = Regressor(norm=False)
    optimizer, weights = None if by_hand else sgd(model), list(model.parameters())

    def step(batch):
        gradients = torch.autograd.grad(model(batch["x"], batch["y"]), weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            if by_hand:
                weight.data -= 0.01 * gradient
            else:
                weight.grad = gradient
        if not by_hand:
            optimizer.step()

    monitor = checked(model, optimizer, mode=mode, config=IDS)
    finding = finding_of(monitor, step, poisoned_batches("cpu", 2))
    assert (finding.step, finding.op) == (2, None if by_hand and mode == "replay" else "aten.log")
    assert finding.samples == ([] if by_hand else [21])


@both_modes
def test_a_run_that_only_evaluates_gets_a_warning(mode):
    model = Regressor().eval()
    monitor = checked(model, mode=mode, config=IDS)
    with torch.inference_mode():
        finding_of(monitor, lambda b: model(b["x"], b["y"]), poisoned_batches("cpu", 2))
    [event] = logged(monitor)
    assert (event["level"], event["step"]) == ("warning", 2) and 21 in event["samples"]


def test_a_check_that_trips_over_a_nan_is_explained():
    model = nn.Sequential(Regressor.Squash(), nn.Linear(4, 1))
    optimizer = sgd(model)

    def step(batch):
        guess = torch.distributions.Normal(model(batch["x"]), 1.0, validate_args=True)
        learn(optimizer, -guess.log_prob(batch["y"]).mean())

    monitor = checked(model, optimizer, config=IDS)
    with pytest.raises(ValueError, match="invalid values"):
        finding_of(monitor, step, poisoned_batches("cpu", 2))
    assert summary(monitor) == [("warn", 2, "aten.log", [21])]


def test_a_model_that_raises_when_run_again_is_still_skipped():
    model = Regressor()
    optimizer, unseen = sgd(model), set(range(6))
    model.register_forward_pre_hook(lambda *_: unseen.remove(monitor.state_dict()["step"]))
    monitor = checked(model, optimizer, mode="replay", action="skip")
    finding_of(
        monitor, lambda b: learn(optimizer, model(b["x"], b["y"])), poisoned_batches("cpu", 2)
    )
    [event] = logged(monitor)
    assert event["action"] == "skip" and "the model raised KeyError" in event["note"]
    assert not unseen


def test_ruined_weights_do_not_get_later_batches_blamed():
    model = Regressor(norm=False)
    optimizer = sgd(model)

    def step(batch):  # with no module call
        learn(optimizer, (model.head.weight[:, :4] * (batch["x"] + 50).log()).sum())

    monitor = checked(model, optimizer, mode="replay", action="warn")
    finding_of(monitor, step, poisoned_batches("cpu", 2))
    assert [event["step"] for event in logged(monitor)] == [2]


def test_a_teachers_last_call_is_no_step_once_the_optimizer_is_gone():
    def train(batches):
        model, teacher = Regressor(), Regressor()
        optimizer = sgd(model)
        for batch in batches:
            learn(optimizer, model(batch["x"], batch["y"]))
            with torch.no_grad():
                teacher(batch["x"], batch["y"])

    with checked() as monitor:
        train(monitor.batches(poisoned_batches("cpu")))
    assert len(read_events(monitor.run_dir, "step")) == 6


def test_a_value_from_the_loops_own_code_gets_its_op():
    model = Regressor()
    optimizer = sgd(model)

    def step(batch):
        learn(optimizer, model(batch["x"].abs(), batch["y"]) * (batch["x"] + 50).sqrt().mean())

    monitor = checked(model, optimizer, mode="replay", action="skip")
    finding_of(monitor, step, poisoned_batches("cpu", 2))
    [event] = logged(monitor)
    assert (event["phase"], event["op"], event["note"]) == ("forward", "aten.sqrt", None)


def two_faults(rank, world):
    found = []
    for action in "skip", "warn":
        model = Regressor(norm=False)
        if action == "skip":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
        optimizer = sgd(model)
        with checked(model, optimizer, action=action, config=IDS) as monitor:
            for batch in monitor.batches(poisoned_batches("cpu", 2 + 2 * rank)):
                learn(optimizer, model(batch["x"], batch["y"]))
        found += [event for event in logged(monitor) if event["rank"] == rank]
    return [(e["action"], e["step"], e["samples"]) for e in found]


def test_an_old_fault_neither_takes_the_blame_nor_is_reported_again_by_other_ranks():
    assert run_ranks(2, two_faults) == [[("skip", 2, [21]), ("warn", 2, [21])], [("skip", 4, [41])]]
