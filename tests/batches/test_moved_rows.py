"""No innocent sample is named when rows move after the model has got them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import opwatch
from helpers.support import read_events

STEPS, ROWS, BAD_STEP, BAD_ROW = 30, 24, 25, 5


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.cell, self.head, self.body = nn.GRU(3, 3, batch_first=True), nn.Linear(3, 1), body

    def forward(self, x, y, lengths):
        return self.body(self, x, y, lengths)


def errors(model, x, y):
    return (model.head(model.cell(x)[1][0]).squeeze(1) - y.sqrt()).square()


def sorted_by_length(model, x, y, lengths):
    order = lengths.argsort(descending=True).to(x.device)
    return errors(model, x[order], y[order]).mean()


def ranked_by_loss(model, x, y, lengths):
    ranked = errors(model, x, y).sort(descending=True).values
    return (ranked * torch.linspace(1, 0.5, ROWS, device=x.device)).mean()


def packed_and_put_back(model, x, y, lengths):
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return F.mse_loss(model.head(model.cell(packed)[1][0]).squeeze(1), y.sqrt())


def named(body, value, device, beside=None):
    torch.manual_seed(0)
    model, y = Model(body).to(device), torch.rand(STEPS, ROWS, device=device) + 1
    y[BAD_STEP, BAD_ROW] = value
    x = torch.randn(STEPS, ROWS, 4, 3, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    plugins = {"nan_check": {"mode": "replay", "action": "skip"}, "spike_check": {}}
    batches = [
        {"x": x[at], "y": y[at], "lengths": torch.randint(1, 5, (ROWS,)), "id": list(range(ROWS))}
        for at in range(STEPS)
    ]
    if beside:  # The bad value is then in data that is not the batch's.
        batches = [each | {"y": each["y"].clamp(1, 2)} for each in batches]
    with opwatch.Monitor({"sample_id": "id", "plugins": plugins}, model, optimizer) as monitor:
        for at, batch in enumerate(monitor.batches(batches)):
            optimizer.zero_grad()
            loss = model(batch["x"], batch["y"], batch["lengths"])
            if beside:
                loss = loss + model(torch.randn_like(x[at]), y[at], torch.full((ROWS,), 4))
            loss.backward()
            optimizer.step()
    [event] = [each for each in read_events(monitor.run_dir) if each["level"] != "info"]
    assert event["step"] == BAD_STEP
    is_among = event.get("whole_batch") or event["kind"] == "bad_batch"
    return [] if is_among else list(map(int, event["samples"]))


@pytest.mark.parametrize("value", [1e6, -1])
@pytest.mark.parametrize("body", [sorted_by_length, ranked_by_loss])
def test_permuted_rows_are_not_taken_for_the_batchs(body, value, device):
    assert named(body, value, device) in ([], [BAD_ROW])


@pytest.mark.parametrize("value", [1e6, -1])
def test_rows_that_are_put_back_keep_their_names(value, device):
    assert named(packed_and_put_back, value, device) == [BAD_ROW]


@pytest.mark.parametrize("value", [1e6, -1])
def test_other_data_with_as_many_rows_is_not_taken_for_the_batch(value):
    assert named(packed_and_put_back, value, "cpu", beside=True) == []


@pytest.mark.parametrize("mixes", [False, True])
def test_targets_that_follow_a_sorted_input_keep_their_names_and_mixed_ones_do_not(mixes):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 1), torch.randn(STEPS, ROWS, 3)
    y = x[..., :1] + 0.3 * torch.randn(STEPS, ROWS, 1)
    y[BAD_STEP, BAD_ROW] = 1000
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with opwatch.Monitor(None, model, optimizer) as monitor:
        for inputs, targets in monitor.batches(list(zip(x, y, strict=True))):
            optimizer.zero_grad()
            order = torch.randperm(ROWS)
            out = model(0.3 * inputs + 0.7 * inputs[order] if mixes else inputs[order])
            F.mse_loss(out, targets[order]).backward()
            optimizer.step()
    [problem] = read_events(monitor.run_dir, "problem")
    assert problem["kind"] == ("bad_batch" if mixes else "bad_sample")
    assert mixes or problem["samples"] == [BAD_ROW]
