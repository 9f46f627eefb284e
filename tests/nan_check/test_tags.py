"""nan_check leaves nothing on tensors."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import opwatch


@pytest.mark.parametrize(
    ("mode", "value"), [("every_op", 1.0), ("every_op", torch.nan), ("replay", torch.nan)]
)
def test_leaving_removes_the_tags(mode, value, device):
    model, x = nn.Linear(2, 2, device=device), torch.full((3, 2), value, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    config = {"plugins": {"nan_check": {"mode": mode}}}
    with suppress(opwatch.NonFiniteError), opwatch.Monitor(config, model, optimizer):
        output = model(x)
        assert bool(vars(output.untyped_storage())) == (mode == "every_op")
        output.sum().backward()
        optimizer.step()
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    tensors = [x, output, model.weight, model.weight.grad, *state]
    assert [vars(tensor.untyped_storage()) for tensor in tensors] == [{}] * len(tensors)
