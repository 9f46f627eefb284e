"""The names that docs/selectors.md gives the tensors of several models."""

import torch
from torch import nn

import opwatch
from helpers.support import read_events


def names(run_dir, hand_over):
    generator, critic = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 1))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (generator, critic)]
    config = {
        "run_dir": run_dir,
        "plugins": {"tensor_stats": {"select": ["module:*0", "param:*bias*"]}},
    }
    with opwatch.Monitor(config, hand_over(generator=generator, critic=critic), optimizers):
        critic(generator(torch.ones(1, 2))).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    return [(event["name"], event["call"]) for event in read_events(run_dir, "tensor_stats")]


def test_a_shared_path():
    assert names("run", lambda **models: [*models.values()]) == [
        ("module:0", 0),
        ("module:0", 1),
        ("param:0.bias", 0),
        ("param:0.bias'", 0),
    ]


def test_a_container_gives_each_its_own_names():
    assert names("run", lambda **models: nn.ModuleDict(models)) == [
        ("module:generator.0", 0),
        ("module:critic.0", 0),
        ("param:generator.0.bias", 0),
        ("param:critic.0.bias", 0),
    ]
