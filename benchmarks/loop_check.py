"""What loop_check costs the host, and whether its memory and its log grow with the run.

    python benchmarks/loop_check.py [--steps 20000]

Both parts run on the CPU with tiny tensors, so they show no time that a GPU would spend.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import opwatch
from opwatch.config.default import DEFAULT


def model_of(blocks):
    def block():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1))

    return nn.Sequential(*(block() for _ in range(blocks)))


def train(monitor, model, steps):
    """Yields after each step. It clips, schedules, and validates after each 100 steps."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step, x in enumerate(monitor.batches(torch.randn(16, 8) for _ in range(steps)), 1):
        F.mse_loss(model(x), x.tanh()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            with torch.no_grad():
                model.eval()(torch.randn(16, 8))
            model.train()
        yield step


def growth(folder, steps):
    """With the default config and loop_check."""
    plugins = DEFAULT["plugins"] | {"loop_check": {}}
    print("step    Python blocks  resident MiB  bytes logged a step since the row above")
    with opwatch.Monitor(DEFAULT | {"run_dir": folder, "plugins": plugins}) as monitor:
        before = logged_before = 0
        for step in train(monitor, model_of(1), steps):
            if step in (steps // 10, steps // 2, steps):
                monitor.state_dict()
                gc.collect()
                logged = sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())
                resident = int(Path("/proc/self/statm").read_text().split()[1]) / 256
                each = (logged - logged_before) / (step - before)
                print(f"{step:<7} {sys.getallocatedblocks():<14} {resident:<13.1f} {each:.1f}")
                before, logged_before = step, logged


def host_time(folder, steps=300):
    """The processor time in loop_check's hooks, for 300 parameters and 150 layers with modes."""
    spent = defaultdict(float)

    def timed(hook, function):
        def call(*arguments):
            step, began = monitor._runtime.machine.index, time.thread_time()
            function(*arguments)
            spent[step] += time.thread_time() - began

        return call

    monitor = opwatch.Monitor({"run_dir": folder, "plugins": {"loop_check": {}}})
    monitor._runtime.host.intercept(timed)
    with monitor:
        for _ in train(monitor, model_of(75), steps):
            pass
    ms = [1000 * spent[step] for step in range(steps)]
    print(f"steps 0 to 8, in all: {sum(ms[:9]):.0f} ms")
    print(f"steps 9 to 63, median: {statistics.median(ms[9:64]):.3f} ms")
    print(f"steps from 64, median: {statistics.median(ms[64:]):.3f} ms")
    print(f"steps from 64, mean: {statistics.mean(ms[64:]):.3f} ms")
    print(
        f"a look, at steps 64, 128 and 256: {', '.join(f'{ms[n]:.1f}' for n in (64, 128, 256))} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=20_000, help="0 leaves the long run out")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        host_time(Path(scratch, "host"))
        if steps:
            growth(Path(scratch, "growth"), steps)
