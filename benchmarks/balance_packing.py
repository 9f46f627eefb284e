"""Time the pack and unpack kernel beside one copy of as many bytes, and beside PyTorch.

python benchmarks/balance_packing.py
"""

import statistics
from functools import partial

import torch

from opwatch_plugins.balance import packing


def cases():
    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="cuda")

    yield "one tensor", [empty(2**28)]
    yield "one tensor, at an odd address", [empty(2**30 + 3, dtype=torch.uint8)[3:]]
    yield "128 images and their labels", [empty(128, 3, 224, 224), empty(128, dtype=torch.int64)]
    yield "64 images of different sizes", [empty(3, 600 + 3 * i, 801) for i in range(64)]
    yield "3 fields of 16 x 1,024 tokens", [empty(16, 1024, dtype=torch.int64) for _ in range(3)]
    yield "512 short sequences", [empty(100 + i, dtype=torch.int64) for i in range(512)]


def microseconds(function, rounds=7, calls=10):
    """The median over rounds of back-to-back calls, so the host's time counts where it limits."""
    times = []
    for _ in range(rounds):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        function()
        events[0].record()
        for _ in range(calls):
            function()
        events[1].record()
        torch.cuda.synchronize()
        times.append(events[0].elapsed_time(events[1]) * 1e3 / calls)
    return statistics.median(times)


def main():
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    print(f"{'':32}{'MiB':>8}{'copy, us':>10}   speed beside it: pack, unpack, a copy_ for each")
    for name, tensors in cases():
        *offsets, size = packing.place(tensors, 0)
        buffer = torch.empty(size, dtype=torch.uint8, device="cuda")
        targets = [torch.empty_like(tensor) for tensor in tensors]
        copy = microseconds(partial(torch.empty_like(buffer).copy_, buffer))
        contenders = (
            partial(packing.pack, tensors, offsets, buffer),
            partial(packing.unpack, buffer, offsets, targets),
            partial(packing.pack_reference, tensors, offsets, buffer),
        )
        times = [microseconds(contender) for contender in contenders]
        speeds = "".join(f"{copy / time:7.2f} ({time:5.0f} us)" for time in times)
        print(f"{name:32}{size / 2**20:8.1f}{copy:10.1f}{speeds}")


if __name__ == "__main__":
    main()
