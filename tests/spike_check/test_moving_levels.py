"""Healthy loops whose loss climbs or restarts by design, and real faults in such loops."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from helpers.gloo_ranks import run_ranks
from helpers.spiking import data, found, mlp, monitor_for, problems, skipped, squared_error


def watched(loop, seed=0, **options):
    torch.manual_seed(seed)
    with monitor_for(decide="late", settings={}) as monitor:
        loop(**options)
    return problems(monitor)


def levels(told):
    return {(each["level"], each["kind"]) for each in told}


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def walk(places, actions):
    """In a corridor from -1 to 1, a step earns 1 until the walker leaves it."""
    after = places + 0.1 * (2 * actions - 1) + 0.1 * torch.randn(places.shape)
    return after, after.abs() < 1


def q_learning(follow, steps=200, rate=lambda step: 3e-3, spoiled=None):
    model = network(1, 2)
    target, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    for step in range(steps):
        places, actions = 2 * torch.rand(64, 1) - 1, torch.randint(2, (64, 1))
        after, goes_on = walk(places, actions)
        with torch.no_grad():
            wanted = 1 + 0.99 * goes_on * target(after).amax(1, keepdim=True)
        wanted[5] += 1e4 * (step == spoiled)
        optimizer.param_groups[0]["lr"] = rate(step)
        update(optimizer, F.smooth_l1_loss(model(places).gather(1, actions), wanted))
        follow(step, target, model)


def softly(step, target, model):
    for old, new in zip(target.parameters(), model.parameters(), strict=True):
        old.data.lerp_(new.data, 0.3)


def now_and_then(step, target, model):
    if step % 60 == 59:
        target.load_state_dict(model.state_dict())


def test_a_loss_that_climbs_with_its_target_network_is_no_warning():
    [problem] = watched(q_learning, follow=softly, steps=300, rate=lambda step: 1e-2)
    assert levels([problem]) == {("info", "divergence")}
    assert "target network" in problem["message"]


def test_a_target_network_that_is_copied_now_and_then_makes_no_spike():
    told = watched(q_learning, follow=now_and_then, rate=lambda step: 2e-2)
    assert levels(told) <= {("info", "divergence")}


def test_a_corrupt_reward_is_named():
    [problem] = watched(q_learning, follow=now_and_then, steps=70, spoiled=62)
    assert (problem["kind"], problem["step"], problem["samples"]) == ("bad_sample", 62, [5])


def test_a_moving_target_does_not_excuse_a_rate_that_climbs_too_high():
    told = watched(q_learning, follow=softly, rate=lambda step: 1e-2 * 1.05**step)
    assert ("warning", "divergence") in levels(told)


def rollouts():
    """The value of a state rises as the walker learns to stay, and so does its error."""
    policy, value = network(1, 2), network(1, 1)
    policy[2].bias.data = torch.tensor([0.0, 2.0])
    optimizer = torch.optim.Adam([*policy.parameters(), *value.parameters()], 3e-3)
    for _ in range(10):
        places, goes_on, seen = 2 * torch.rand(8, 1) - 1, torch.ones(8, 1, dtype=torch.bool), []
        for _ in range(60):
            with torch.no_grad():
                actions = policy(places).softmax(1).multinomial(1)
            seen.append((places, actions, goes_on))
            places, stays = walk(places, actions)
            goes_on = goes_on & stays
        places, actions, alive = (torch.stack(each) for each in zip(*seen, strict=True))
        returns = alive.flip(0).cumsum(0).flip(0).float()
        places, actions, returns = (each[alive][:, None] for each in (places, actions, returns))
        for _ in range(16):
            rows = torch.randint(len(places), (64,))
            error = returns[rows] - value(places[rows])
            odds = policy(places[rows]).log_softmax(1).gather(1, actions[rows])
            update(optimizer, (error.square() - odds * (error - error.mean()).detach()).mean())


def episodes():
    """REINFORCE without a baseline sums more and larger returns as the walker gets better."""
    policy = nn.Linear(1, 2)
    nn.init.zeros_(policy.weight)
    policy.bias.data = torch.tensor([0.0, 2.0])
    optimizer = torch.optim.Adam(policy.parameters(), 2e-2)
    for _ in range(110):
        place, goes_on, odds = torch.zeros(1), True, []
        while goes_on and len(odds) < 50:
            each = policy(place).log_softmax(0)
            action = each.exp().multinomial(1)
            odds.append(each[action])
            place, goes_on = walk(place, action)
        update(optimizer, -(torch.cat(odds) * torch.arange(len(odds), 0, -1)).sum())


@pytest.mark.parametrize(("loop", "reason"), [(rollouts, "acts"), (episodes, "episodes")])
def test_a_loss_that_climbs_as_a_policy_gets_better_is_no_warning(loop, reason):
    told = watched(loop)
    assert levels(told) == {("info", "divergence")}
    assert reason in told[0]["message"]


@pytest.mark.parametrize("beside", ["a fixed teacher", "an average that is validated"])
def test_another_model_that_moves_no_target_excuses_no_climb(beside):
    def loop():
        model, other = mlp(), mlp()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for step, batch in enumerate(data(160)):
            with torch.no_grad():
                if beside == "a fixed teacher":
                    batch["y"] += other(batch["x"])
                else:
                    softly(step, other, model)
                    for _ in range(20 * (step % 16 == 15)):
                        other(batch["x"]), model(batch["x"])
            batch["y"] += max(step - 60, 0) / 50 * torch.randn(32, 4)
            update(optimizer, squared_error(model, batch))

    assert ("warning", "divergence") in levels(watched(loop))


def reptile(optimizer_per_task, steps, tasks=24, spoiled=None):
    model = network(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for task in range(tasks):
        before, height, phase = copy.deepcopy(model.state_dict()), *torch.rand(2)
        if optimizer_per_task:
            optimizer = torch.optim.SGD(model.parameters(), 0.02)
        for step in range(steps):
            x = 10 * torch.rand(10, 1) - 5
            y = (0.1 + 5 * height) * (x + 2 * math.pi * phase).sin()
            y[2] += 1e3 * ((task, step) == spoiled)
            update(optimizer, F.mse_loss(model(x), y))
        model.load_state_dict({k: before[k].lerp(v, 0.1) for k, v in model.state_dict().items()})


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer_per_task": False, "steps": 12},
        {"optimizer_per_task": True, "steps": 4, "tasks": 80},
    ],
    ids=["one optimizer", "an optimizer for each task"],
)
def test_a_new_task_is_no_spike_and_has_no_bad_sample(options):
    assert levels(watched(reptile, **options)) <= {("info", "divergence")}


@pytest.mark.parametrize("optimizer_per_task", [False, True])
def test_a_corrupt_sample_of_a_task_is_named(optimizer_per_task):
    options = {"optimizer_per_task": optimizer_per_task, "steps": 6, "tasks": 8}
    [problem] = watched(reptile, spoiled=(5, 0), **options)
    assert (problem["kind"], problem["step"], problem["samples"]) == ("bad_sample", 30, [2])


def test_a_client_with_other_classes_is_no_spike():
    def rounds():
        model, centers = network(8, 6), torch.randn(6, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            shared, trained = copy.deepcopy(model.state_dict()), []
            for client in range(3):
                model.load_state_dict(shared)
                for labels in 2 * client + torch.randint(2, (30, 32)):
                    logits = model(centers[labels] + torch.randn(32, 8))
                    update(optimizer, F.cross_entropy(logits, labels))
                trained.append(copy.deepcopy(model.state_dict()))
            model.load_state_dict({key: sum(each[key] for each in trained) / 3 for key in shared})

    assert watched(rounds) == []


@pytest.mark.parametrize("decide", ["now", "late"])
@pytest.mark.parametrize("clamps", [False, True])
def test_neither_a_skip_nor_clamping_at_each_step_restarts_the_level(decide, clamps):
    model, batches = mlp(), data(45)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in 30, 38:
        batches[step]["y"] += 3
    with monitor_for(model, optimizer, decide, action="skip") as monitor:
        for batch in monitor.batches(batches):
            update(optimizer, squared_error(model, batch))
            if clamps:
                model.fc.weight.detach().clamp_(-1, 1)
    assert skipped(monitor) == [30, 38]
    assert found(monitor) == [("bad_batch", 30), ("bad_batch", 38)]


def test_a_likelihood_that_is_too_sure_of_one_sample_is_no_warning():
    def loop():
        model = nn.Sequential(nn.Linear(8, 64), nn.SiLU(), nn.Linear(64, 2))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, (0.8, 0.99))
        for _ in range(40):
            x = torch.randn(32, 8)
            mean, spread = model(x).unbind(1)
            wanted = x[:, 0] + 0.1 * torch.randn(32)
            update(optimizer, F.gaussian_nll_loss(mean, wanted, F.softplus(spread)))

    assert watched(loop, seed=2) == []


def diverge(in_step=lambda step, x: None, after_epoch=lambda model: None):
    """From step 250 on, ever more noise is added to the gradients."""
    torch.manual_seed(0)
    model, loader = network(8, 8), DataLoader(TensorDataset(torch.randn(64 * 50, 8)), 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with monitor_for(decide="late", settings={}) as monitor:
        for epoch in range(10):
            for step, (x,) in enumerate(monitor.batches(loader), 50 * epoch):
                in_step(step, x)
                optimizer.zero_grad()
                F.mse_loss(model(x), x + 0.3 * torch.randn_like(x)).backward()
                for each in model.parameters():
                    each.grad.add_(torch.randn_like(each), alpha=0.005 * max(step - 250, 0))
                optimizer.step()
            after_epoch(model)
    return levels(problems(monitor))


def test_drawing_samples_between_epochs_excuses_no_divergence():
    @torch.no_grad()
    def draw(model):
        z = torch.randn(4, 8)
        for _ in range(50):
            z = 0.9 * model(z)

    assert diverge(after_epoch=draw) == {("warning", "divergence")}


def diverge_beside_a_sharded_teacher(rank, world):
    teacher = network(8, 8).requires_grad_(False)
    fully_shard(teacher, mesh=init_device_mesh("cpu", (world,)))

    @torch.no_grad()
    def ask(step, x):
        teacher(x) if step < 200 else teacher.reshard()

    return diverge(ask)


def test_a_teacher_whose_memory_has_been_freed_is_not_read():
    assert run_ranks(1, diverge_beside_a_sharded_teacher) == [{("warning", "divergence")}]
