"""`dump` and `tensor_stats` on a compiled model."""

import pytest
import torch

from helpers.dump_support import Net, batches, config, rows, train
from helpers.support import read_events


def run(**plugins):
    """How often the model was compiled, and how often the compiled code ran."""
    counts = {"compiled": 0, "ran": 0}

    def backend(graph, _):
        def compiled(*args):
            counts["ran"] += 1
            return graph(*args)

        counts["compiled"] += 1
        return compiled

    torch.compiler.reset()
    train(config(**plugins), batches(103), torch.compile(Net(), backend=backend, fullgraph=True))
    return counts


def test_parameters_gradients_and_batches_cost_no_compilation():
    dump = {"fields": {"x": "batch:x"}, "params": ["*"]}
    stats = {"select": ["param:*", "param_grad:*", "batch:x"]}
    assert run(dump=dump, tensor_stats=stats) == {"compiled": 1, "ran": 103}
    assert (len(rows()), len(rows("run/dump/_params"))) == (103 * 8, 103 * 4)
    assert len(read_events("run", "tensor_stats")) == 103 * 9


def test_a_module_due_at_step_100_is_there():
    dump = {"fields": {"y": "module:head", "dy": "grad:head"}, "start_step": 100, "end_step": 101}
    stats = {"select": ["module:body"], "every_steps": 100}
    assert run(dump=dump, tensor_stats=stats) == {"compiled": 1, "ran": 103}
    train(config("eager", dump=dump), batches(101))
    assert len(rows()) == 8
    for found, expected in zip(rows(), rows("eager/dump"), strict=True):
        assert found["y"] + found["dy"] == pytest.approx(expected["y"] + expected["dy"])
    assert [event["step"] for event in read_events("run", "tensor_stats")] == [0, 100]
