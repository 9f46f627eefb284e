"""Helpers for the tests of fake_quant."""

from pathlib import Path

import torch
from torch import nn

import opwatch

RECORDINGS = Path(__file__).parents[1] / "fake_quant" / "recordings"
FORMATS = ["int", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4", "nvfp4"]
STATEFUL = ["range_abs_max", "moving_average_abs_max", "ema_abs_max"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def seeded(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same_bits(actual, expected, note=""):
    """Zeros must have the same sign. Any NaN equals any other."""
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{note}\n{text}"
    )
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all(), note


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    """Calls `shared` twice, each time through `wrap`."""

    def __init__(self, wrap=lambda function, x: function(x)):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.shared, self.head = nn.Linear(32, 32), Block(), nn.Linear(32, 1)
        self.wrap = wrap

    def forward(self, x):
        return self.head(self.wrap(self.shared, self.wrap(self.shared, self.first(x))))


def config_of(*rules, plugins=None, **options):
    return {"plugins": {"fake_quant": {"rules": list(rules), **options}, **(plugins or {})}}


def data(count, device="cpu"):
    """Batches whose magnitudes differ, so that an observer's history matters."""
    return [seeded(4, 32, seed=seed).to(device) * (1 + seed % 3) for seed in range(count)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, optimizer, batches, accumulate=1):
    losses = []
    for index, x in enumerate(batches, 1):
        loss = model(x).square().mean()
        loss.backward()
        losses.append(loss.detach())
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses)


def watched(config, model, batches, accumulate=1):
    """Train under a monitor. Returns the losses and the monitor."""
    optimizer = sgd(model)
    with opwatch.Monitor(config, model, optimizer) as monitor:
        return train(model, optimizer, monitor.batches(batches), accumulate), monitor
