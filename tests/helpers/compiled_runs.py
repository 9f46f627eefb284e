"""Small models, ways to compile them, and the comparison of their runs with eager ones."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._dynamo.backends.registry import lookup_backend
from torch.utils.checkpoint import checkpoint

import opwatch
from helpers.dump_support import batches, rows
from helpers.support import read_events

EVERYTHING = ["module:*", "input:*", "grad:*"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act, self.skip = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Identity()

    def forward(self, x, scale=None):
        x = x.sin()
        return self.skip(x) + self.act(self.fc(self.fc(x))), {"size": x.abs().mean(1)}


class Net(nn.Module):
    def __init__(self, depth=2, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head, self.reentrant = nn.Linear(4, 4), nn.Linear(4, 2), reentrant
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        for block in (*self.blocks, self.blocks[0]):

            def run(x, block=block):
                x, extra = block(x, scale=None)
                return x + extra["size"][:, None]

            x = (
                run(x)
                if self.reentrant is None
                else checkpoint(run, x, use_reentrant=self.reentrant)
            )
        return self.head(x)


class Backend:
    """Counts the graphs that are compiled, and their runs."""

    def __init__(self, name="aot_eager"):
        torch.compiler.reset()
        self.name, self.graphs, self.runs = name, 0, 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = lookup_backend(self.name)(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


@contextmanager
def inductor_counts():
    """The graphs that are compiled meanwhile, and the replays of CUDA graphs."""
    torch.compiler.reset()
    counts, stats = Counter(), torch._dynamo.utils.counters["stats"]
    before, replay = stats["unique_graphs"], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: counts.update(["replays"]) or replay(graph)
    try:
        yield counts
    finally:
        torch.cuda.CUDAGraph.replay = replay
        counts["graphs"] = stats["unique_graphs"] - before


def whole(model, backend, **options):
    return torch.compile(model, backend=backend, fullgraph=True, **options)


def in_place(model, backend):
    model.compile(backend=backend, fullgraph=True)
    return model


def regional(model, backend):
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    return model


def wrapped_blocks(model, backend):
    model.blocks = nn.ModuleList(whole(block, backend) for block in model.blocks)
    return model


def train(folder, plugins, model, data=None, given=True, loss=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loss = loss or (lambda x: model(x).square().mean())
    settings = {"run_dir": folder, "sample_id": "id", "plugins": plugins}
    with opwatch.Monitor(settings, *((model, optimizer) if given else ())) as monitor:
        for batch in monitor.batches(batches(4) if data is None else data):
            loss(batch["x"]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def observers(select=EVERYTHING, every_steps=1):
    fields = {"y": "module:blocks.*.fc", "x": "input:blocks.1#0", "dy": "grad:blocks.*.fc"}
    return {
        "tensor_stats": {"select": select, "every_steps": every_steps, "warnings": False},
        "dump": {"fields": fields, "mode": "hash", "interval": 2, "every_steps": every_steps},
    }


def assert_same_records(folder="compiled", expected="eager", tolerance=1e-4):
    def stats(run):
        events = read_events(run, "tensor_stats")
        keys = [
            (e["rank"], e["step"], e["name"], e["call"], e["training"], *e["shape"]) for e in events
        ]
        assert set(Counter(keys).values()) == {1}
        return {key: [e["mean"], e["std"], e["max"]] for key, e in zip(keys, events, strict=True)}

    found, wanted = stats(folder), stats(expected)
    assert found.keys() == wanted.keys()
    for key, values in wanted.items():
        assert found[key] == pytest.approx(values, rel=tolerance, abs=tolerance / 10), key
    for row, other in zip(rows(f"{folder}/dump"), rows(f"{expected}/dump"), strict=True):
        assert row.keys() == other.keys()
        for name, value in other.items():
            close = pytest.approx(value, abs=tolerance) if isinstance(value, list) else value
            assert row[name] == close, name


def warnings_of(folder="compiled"):
    return [e["event"] for e in read_events(folder) if e["level"] == "warning"]
