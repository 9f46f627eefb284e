"""Small runs for the tests of `dump` and `tensor_stats`, and readers of what they store."""

import multiprocessing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import opwatch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.act, self.head = nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.act(self.body(x)))


def batches(count, size=8, start=0, device="cpu"):
    """Sample n has the id n and always the same input."""
    for first in range(start, start + count * size, size):
        ids = torch.arange(first, first + size)
        x = (ids[:, None] * torch.tensor([1.0, 1.7, 2.3, 0.3])).sin()
        yield {"id": ids, "x": x.to(device), "text": [f"sample {i}" for i in ids.tolist()]}


def config(run_dir="run", **plugins):
    return {
        "run_dir": str(run_dir),
        "sample_id": "id",
        "sample_content": "text",
        "plugins": plugins,
    }


def train(settings, data, model=None, accumulate=1, **monitor):
    model = Net() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor(settings, model, optimizer, **monitor) as watching:
        for index, batch in enumerate(watching.batches(data), 1):
            model(batch["x"]).square().mean().backward()
            if index % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model


def in_children(function, *each_arguments):
    """The exit codes of one process for each tuple of arguments. torch is imported once for all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "opwatch.monitor", "pandas"])
    children = [context.Process(target=function, args=arguments) for arguments in each_arguments]
    for child in children:
        child.start()
    for child in children:
        child.join(200)
        child.kill()
    return [child.exitcode for child in children]


def rows(folder="run/dump"):
    tables = [pq.read_table(path) for path in sorted(Path(folder).glob("*.parquet"))]
    return pa.concat_tables(tables, promote_options="permissive").to_pylist() if tables else []
