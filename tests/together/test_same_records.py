"""A plugin's records do not depend on the other plugins, or on its mode."""

import torch
from torch import nn

import opwatch
from helpers.support import read_events


def train(x, **plugins):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with opwatch.Monitor({"run_dir": "run", "plugins": plugins}, model, optimizer):
        model(x).sum().backward()
        optimizer.step()


def test_quantizing_a_parameter_does_not_renumber_its_statistics():
    fake_quant = {"rules": [{"select": "param:weight"}], "apply": False}
    train(torch.ones(2, 4), fake_quant=fake_quant, tensor_stats={"select": ["param:*"]})
    calls = {e["name"]: e["call"] for e in read_events("run", "tensor_stats")}
    assert calls == {"param:weight": 0, "param:bias": 0}


def test_both_modes_name_one_line_in_a_model_without_user_code():
    for mode in "every_op", "replay":
        train(torch.full((2, 4), torch.nan), nan_check={"mode": mode, "action": "skip"})
    first, second = read_events("run", "nonfinite")
    assert second["source"] == first["source"]
    assert first["source"].startswith(__file__)
