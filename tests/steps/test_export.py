"""Exporting a model inside the monitor."""

import pytest
import torch
from torch import nn
from torch.jit import trace_module  # bound before any monitor starts

import opwatch
from helpers.probes import Ops, Story, learn, monitor_with, small_run
from helpers.support import read_events
from opwatch_plugins.fake_quant import FakeQuantizer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

PLUGINS = {
    "nan_check": {"action": "skip"},
    "tensor_stats": {"select": ["module:*"], "every_steps": 1},
    "dump": {"fields": {"y": "module:."}},
    "fake_quant": {
        "rules": [{"select": "param:*"}, {"select": "input:*", "observer": "ema_abs_max"}]
    },
}


def kinds(graph):
    return [node.kind() for node in graph.nodes()]


def decomposed(model, x):
    return torch.export.export(model, (x,)).run_decompositions().graph_module.code


EXPORTS = {
    "trace": lambda model, x: kinds(torch.jit.trace(model, x).inlined_graph),
    "trace_module": lambda model, x: kinds(trace_module(model, {"forward": x}).inlined_graph),
    "older_onnx": lambda model, x: kinds(torch.jit._get_trace_graph(model, (x,))[0]),
    "newer_onnx": decomposed,
}


@pytest.mark.parametrize("how", EXPORTS)
def test_an_export_gives_the_unwatched_graph_and_leaves_no_mark(device, how):
    (model, optimizer), x = small_run(device), torch.randn(3, 4, device=device)
    monitor = monitor_with({"story": Story}, config={"plugins": PLUGINS})
    with monitor:
        learn(model, optimizer, x)
        before = monitor.state_dict()["plugins"]["fake_quant"]["states"]
        graph = EXPORTS[how](model, 100 * x)
        assert torch.equal(monitor.state_dict()["plugins"]["fake_quant"]["states"], before)
        assert monitor.plugin("story").text == "begin 0, update, end 0"
        learn(model, optimizer, x)
    assert graph == EXPORTS[how](model, x)
    stats = read_events(monitor.run_dir, "tensor_stats")
    first, second = ([e["name"] for e in stats if e["step"] == step] for step in (0, 1))
    assert first == second != []


def test_a_trace_shows_no_op_and_holds_the_master_weights(device):
    (model, optimizer), x = small_run(device), torch.randn(3, 4, device=device)
    config = {"plugins": {"fake_quant": {"rules": [{"select": "param:*", "bits": 2}]}}}
    with monitor_with({"ops": Ops}, model, optimizer, config) as monitor:
        traced = torch.jit.trace(model, x)
        assert not monitor.plugin("ops").seen
        quantized = model(x)
    assert torch.allclose(traced(x), model(x)) and not torch.allclose(quantized, model(x))


def test_the_quantizer_module_refuses_a_trace():
    with pytest.raises(opwatch.ConfigError, match="cannot record a FakeQuantizer"):
        torch.jit.trace(nn.Sequential(FakeQuantizer()), torch.ones(2))
