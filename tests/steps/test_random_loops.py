"""Random training loops end with the same weights, buffers and random state, watched or not."""

import json
import random
from contextlib import suppress

import pytest
import torch
from torch import nn

import opwatch

PLUGINS = {
    "replay": {"nan_check": {"mode": "replay"}},
    "skip": {"nan_check": {"mode": "replay", "action": "skip"}},
    "every_op": {"nan_check": {"mode": "every_op"}},
}
ACTIONS = {
    "fetch": 5,
    "forward": 6,
    "backward": 6,
    "update": 5,
    "zero_grad": 3,
    "zero_model": 1,
    "unset_gradients": 1,
    "forward_without_gradients": 2,
    "evaluate": 1,
    "new_epoch": 1,
    "closure": 1,
    "scaled_iteration": 1,
    "failing_forward": 1,
    "failing_backward": 1,
    "failing_update": 1,
}


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


class FlakySGD(torch.optim.SGD):
    fails = False

    def step(self, closure=None):
        if self.fails:
            self.fails = False
            raise Failure
        return super().step(closure)


class Loop:
    """Each method is one thing that a loop may do. `which` picks an optimizer or a variant."""

    def __init__(self, optimizers):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Tanh(), nn.Linear(4, 1)
        )
        parts = [self.model] if optimizers == 1 else [self.model[:2], self.model[2:]]
        self.optimizers = [FlakySGD(part.parameters(), 0.01, momentum=0.5) for part in parts]
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        self.data = list(torch.randn(4, 5, 3))
        self.x, self.loss = self.data[0], None

    def run(self, actions, batches):
        self.batches = batches
        self.new_epoch(0)
        for name, which in actions:
            with suppress(Failure):
                getattr(self, name)(which)
        return [*self.model.state_dict().values(), torch.get_rng_state()]

    def optimizer(self, which):
        return self.optimizers[which % len(self.optimizers)]

    def new_epoch(self, which):
        self.stream = self.batches(self.data)

    def fetch(self, which):
        if (x := next(self.stream, None)) is None:
            self.new_epoch(which)
            x = next(self.stream)
        self.x = x

    def forward(self, which):
        self.loss = self.model(self.x * 1 if which else self.x).square().mean()

    def forward_without_gradients(self, which):
        with torch.no_grad():
            self.model(self.x)

    def evaluate(self, which):
        self.model.eval()
        with torch.set_grad_enabled(bool(which)):
            for x in self.batches(self.data[:2]):
                self.model(x)
        self.model.train()

    def backward(self, which):
        if self.loss is None:
            self.forward(which)
        loss, self.loss = self.loss, None
        loss.backward()
        return loss

    def update(self, which):
        self.loss = None  # its graph holds the old weights
        self.optimizer(which).step()

    def closure(self, which):
        def closure():
            self.zero_grad(which)
            return self.backward(which)

        self.optimizer(which).step(closure)

    def scaled_iteration(self, which):
        self.zero_model(which)
        self.forward(which)
        loss, self.loss = self.loss, None
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

    def zero_grad(self, which):
        self.optimizer(which).zero_grad()

    def zero_model(self, which):
        self.model.zero_grad(set_to_none=bool(which))

    def unset_gradients(self, which):
        for parameter in self.model.parameters():
            parameter.grad = None

    def failing_forward(self, which):
        with self.model[3].register_forward_hook(fail):
            self.forward(which)

    def failing_backward(self, which):
        with self.model[0].weight.register_hook(fail):
            self.backward(which)

    def failing_update(self, which):
        self.optimizer(which).fails = True
        self.update(which)


def random_actions(seed):
    """A short body that repeats, as a loop's does, with a few actions left out each time."""
    rng = random.Random(seed)
    names = rng.choices(list(ACTIONS), list(ACTIONS.values()), k=rng.randint(3, 10))
    body = [(name, rng.randrange(2)) for name in names]
    return [action for action in body * 4 if rng.random() < 0.85]


def check(actions, optimizers, plugins, shows_batches, run_dir):
    expected = Loop(optimizers).run(actions, iter)
    loop = Loop(optimizers)
    config = {"run_dir": run_dir, "plugins": plugins}
    with opwatch.Monitor(config, loop.model, loop.optimizers) as monitor:
        found = loop.run(actions, monitor.batches if shows_batches else iter)
    assert all(map(torch.equal, found, expected)), actions

    lines = [line for path in monitor.run_dir.glob("events-*") for line in path.open()]
    events = [json.loads(line) for line in lines]
    numbers = [event["step"] for event in events if event["event"] == "step"]
    assert numbers == list(range(len(numbers))), actions
    assert not [event for event in events if event["event"] == "nonfinite"], actions


@pytest.mark.parametrize("seed", range(20))
def test_a_random_loop_trains_as_it_does_unwatched(seed, tmp_path):
    plugins = list(PLUGINS.values())[seed % 3]
    check(random_actions(seed), 1 + seed % 2, plugins, seed % 5 > 0, tmp_path)
