"""Host memory over a long run with `dump` and `tensor_stats`, on Linux.

python benchmarks/dump_memory.py [--steps 10000]
"""

import argparse
import resource
import sys
from pathlib import Path

import torch
from timing import watched
from torch import nn
from workloads import DEVICE, Workload

SIZE, WIDTH, READINGS = 256, 64, 10
FIELDS = {"hidden": "module:1", "gradient": "grad:1", "x": "batch:x"}
PLUGINS = {
    "dump": {"mode": "hash", "interval": 100, "fields": FIELDS},
    "weights": {"use": "dump", "params": ["*"], "every_steps": 100},
    "tensor_stats": {"select": ["module:*", "param:*", "param_grad:*"], "format": "parquet"},
}


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def batches(steps):
    for step in range(steps):
        yield {"id": torch.arange(SIZE) + step * SIZE, "x": torch.randn(SIZE, WIDTH, device=DEVICE)}


def train(workload, data, steps):
    readings = []
    for step, batch in enumerate(data, 1):
        workload.step(batch)
        readings.append(resident_mib())
        if step % (steps // READINGS) == 0:
            span = f"{min(readings):.0f} to {max(readings):.0f} MiB"
            print(f"up to step {step}: {span}, {sys.getallocatedblocks()} objects", flush=True)
            readings.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    workload = Workload(
        model, optimizer, {}, lambda m, b: (m(b["x"]) - b["x"][:, :1]).square().mean()
    )
    with watched({"sample_id": "id", "plugins": PLUGINS})(workload) as monitor:
        train(workload, monitor.batches(batches(steps)), steps)


if __name__ == "__main__":
    main()
