"""A healthy op leaves only a row on the tape, and the tape does not pile up."""

import sys

import pytest
import torch
from torch import nn

from helpers.checking import checked, finding_of
from opwatch_plugins.nan_check import flow, ledger, tracer
from opwatch_plugins.nan_check.tape import Tag
from opwatch_plugins.nan_check.values import Origin, Value


def test_healthy_steps_are_not_analysed(device, monkeypatch):
    built = []
    monkeypatch.setattr(ledger, "matters", built.append)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with checked(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(3, 4, device=device)).square().mean().backward()
            optimizer.step()
    assert not built


@pytest.mark.parametrize("accumulating", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_what_is_kept_does_not_grow(masked, accumulating, device, monkeypatch):
    monkeypatch.setattr(tracer, "MAX_OPEN_ROWS", 16)
    monkeypatch.setattr(flow, "MAX_BIRTHS", 4)
    model, counts = nn.Linear(4, 4, device=device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    carried = torch.zeros(5, 4, device=device)
    with checked(model, optimizer):
        for number in range(200):
            mask = torch.full((4, 4), -torch.inf if masked else 0.0, device=device).triu(1)
            output = (model(carried[1:].clone()) + mask).softmax(1)
            carried = torch.cat([output.detach(), carried[:1]])
            output.square().mean().backward()
            if not accumulating:
                optimizer.step()
                optimizer.zero_grad()
            output.sum().item()  # On a GPU, results are in by now.
            # Each instance refers to its class. A step keeps each pass's loss and a small sample
            # of its input, and both have a tag.
            alive = sum(map(sys.getrefcount, (Tag, Value, Origin)))
            counts.append(alive - 2 * number * accumulating)
    assert max(counts[-20:]) < max(counts[:40]) + 60


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_an_overflow_in_a_norms_statistics_is_the_norms(norm, device):
    model = nn.Sequential(norm(4), nn.Linear(4, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    signs = torch.tensor([[1.0, -1, 1, -1], [-1, 1, -1, 1]], device=device).repeat(2, 1)

    def step(number):
        model(signs * (3e38 if number == 2 else 1)).mean().backward()
        optimizer.step()

    finding = finding_of(checked(model, optimizer), step)
    assert (finding.step, finding.phase, finding.module) == (2, "forward", "0")
    assert finding.op.endswith("_norm")
