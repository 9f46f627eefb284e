"""What one plugin does must not change what another records."""

import pytest
import torch
from torch import nn

import opwatch
from support import read_events


def train(model, **plugins):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with opwatch.Monitor({"run_dir": "run", "plugins": plugins}, model, optimizer):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


@pytest.mark.xfail(strict=True, reason="a parameter's transforms and watches share one count")
def test_quantizing_a_parameter_does_not_renumber_its_statistics():
    fake_quant = {"rules": [{"select": "param:weight"}], "apply": False}
    train(nn.Linear(4, 4), fake_quant=fake_quant, tensor_stats={"select": ["param:*"]})
    calls = {e["name"]: e["call"] for e in read_events("run", "tensor_stats")}
    assert calls == {"param:weight": 0, "param:bias": 0}
