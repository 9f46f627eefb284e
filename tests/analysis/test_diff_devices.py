"""A run on the CPU compares with the same run on another device."""

import json

import torch
from torch.utils.data import DataLoader

import opwatch
from helpers.recorded_runs import DUMP, STATS, Net, samples


def train_on(device, run_dir, nudged_step=None):
    torch.manual_seed(0)
    model = Net("fc").to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    plugins = {"tensor_stats": STATS, "dump": DUMP | {"params": ["*"]}}
    config = {"run_dir": run_dir, "sample_id": "id", "plugins": plugins}
    with opwatch.Monitor(config, model, optimizer) as monitor:
        for step, batch in enumerate(monitor.batches(DataLoader(samples(), batch_size=4))):
            if step == nudged_step:
                model.head.bias.data += 0.1
            optimizer.zero_grad()
            model(batch["x"].to(device)).square().mean().backward()
            optimizer.step()


def test_a_tolerance_passes_another_device_and_finds_a_planted_difference(cli, device):
    def diff(other):
        status, out, err = cli("diff", "cpu", other, "--rtol", "1e-3", "--atol", "1e-5", "--json")
        assert status in (0, 1), err
        return json.loads(out)

    train_on("cpu", "cpu")
    train_on(device, "same")
    train_on(device, "nudged", nudged_step=3)

    same = diff("same")
    assert same["alike"], same
    # In each step: 5 modules, 4 of which get a gradient, and 4 parameters with theirs.
    assert same["compared"] == {"stats": 6 * 17, "fields": 24 * 2, "params": 6 * 4}

    nudged = diff("nudged")
    assert (nudged["first"]["step"], nudged["first"]["name"]) == (3, "module:head")
    assert nudged["first_loss"]["step"] == 3
    assert {row["source"] for row in nudged["most_different"]} == {"stats", "fields", "params"}
