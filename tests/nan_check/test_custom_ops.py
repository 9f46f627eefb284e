"""Custom ops whose names or arguments resemble those of PyTorch's own."""

import pytest
import torch

import opwatch
from helpers.probes import learn, small_run

_library = torch.library.Library("lookalike", "DEF")
for schema, function in {
    "pow(Tensor x, float exponent=2.0) -> Tensor": lambda x, exponent=2.0: x**exponent,
    "div(Tensor x, int divisor) -> Tensor": lambda x, divisor: x / divisor,
    "clear(Tensor(a!)? x=None) -> ()": lambda x=None: None,
}.items():
    _library.impl(_library.define(schema), function, "CompositeExplicitAutograd")
ops = torch.ops.lookalike


def test_they_are_checked_like_any_other_op(device):
    (model, optimizer), x = small_run(device), torch.ones(3, 4, device=device)
    with opwatch.Monitor({"plugins": {"nan_check": {}}}, model, optimizer):
        ops.clear()
        learn(model, optimizer, ops.div(ops.pow(x), 2))
        with pytest.raises(opwatch.NonFiniteError) as raised:
            learn(model, optimizer, ops.div(x, 0))
    assert (raised.value.finding.step, raised.value.finding.op) == (1, "lookalike.div")
