"""Time the statistics of one large tensor, beside `torch.sum` and the same in PyTorch's ops.

python benchmarks/tensor_stats_kernel.py [--mib 1024]
"""

import argparse
from functools import partial

import torch
from fake_quant_kernels import milliseconds
from plain_hooks import statistics_of

from opwatch.gpu.budget import Budget
from opwatch.gpu.slots import Slots
from opwatch_plugins.tensor_stats import kernel, row


def scan(x, histogram=False, fingerprint=False):
    launcher = kernel.Launcher(x.device, histogram, fingerprint, Budget().empty)
    return partial(launcher.scan, x, Slots(x.device, row.width(histogram), Budget()))


def contenders(x):
    yield "`torch.sum`", x.sum
    yield "Statistics", scan(x)
    yield "Statistics, after a ReLU", scan(x.relu())
    yield "Statistics, transposed", scan(x.T)
    yield "Statistics, all NaN", scan(torch.full_like(x, torch.nan))
    yield "With the histogram", scan(x, histogram=True)
    yield "With the fingerprint", scan(x, fingerprint=True)
    yield "With both", scan(x, histogram=True, fingerprint=True)
    yield "The statistics in PyTorch's ops", partial(statistics_of, x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    size = parser.parse_args().mib << 20
    table = {}
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(size // dtype.itemsize // 8192, 8192, dtype=dtype, device="cuda")
        times = {name: milliseconds(function) for name, function in contenders(x)}
        for name, time in times.items():
            table.setdefault(name, []).append(f"{time:.3f} | {times['`torch.sum`'] / time:.2f}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| | float32, ms | Speed | bfloat16, ms | Speed |\n|---|---|---|---|---|")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
