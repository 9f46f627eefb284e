"""What the default config costs two CPU ranks under DeepSpeed and FSDP1, on steps of about 100 ms.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/engines.py

Rounds without a monitor and with one take turns. Each new monitor first gets 20 steps that are not
timed, in which its plugins make their early checks. On a busy machine only the CPU time is telling.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader

import opwatch

ENGINES = ("zero1", "zero2", "zero3", "fsdp1", "fsdp1-orig")
COLLECTIVES = ("all_reduce", "all_gather", "broadcast")
WORDS, WIDTH, LAYERS, LENGTH, WARM_UP = 256, 128, 4, 128, 20


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
                for _ in range(LAYERS)
            )
        )

    def forward(self, tokens):
        logits = self.head(self.layers(self.embedding(tokens[:, :-1])))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def under_deepspeed(stage, rows):
    import deepspeed

    model = Model()
    zero = {"stage": stage, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    config = {"train_micro_batch_size_per_gpu": rows, "gradient_clipping": 1.0}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 1e-4),
        config=config | {"zero_optimization": zero},
    )

    def step(tokens):
        engine.backward(engine(tokens))
        engine.step()

    return step


def under_fsdp1(use_orig_params):
    model = FullyShardedDataParallel(
        Model(),
        auto_wrap_policy=ModuleWrapPolicy([nn.TransformerEncoderLayer]),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(tokens):
        model(tokens).backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def build(name, rows):
    if name.startswith("zero"):
        return under_deepspeed(int(name[-1]), rows)
    return under_fsdp1(name.endswith("orig"))


def timed(step, batches, steps):
    """A step's wall time, and the CPU time of all of a rank's threads, as means over the ranks."""
    dist.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(steps):
        step(next(batches))
    times = torch.tensor([time.perf_counter() - wall, time.process_time() - cpu]) / steps
    dist.all_reduce(times)
    return (times / dist.get_world_size()).tolist()


def own_collectives(step, batches, steps=5):
    """The most that the monitor makes in a step, and the most bytes in one of them."""
    counts, sizes = [], [0]

    def counting(original):
        def call(*args, **kwargs):
            given = [*args, *kwargs.values()]
            if any(getattr(each, "group_name", "").startswith("opwatch") for each in given):
                counts[-1] += 1
                sizes.extend(each.nbytes for each in given if torch.is_tensor(each))
            return original(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, **{name: counting(getattr(dist, name)) for name in COLLECTIVES}):
        for _ in range(steps):
            counts.append(0)
            step(next(batches))
    return max(counts), max(sizes)


def measure(name, options, folder):
    generator = torch.Generator().manual_seed(dist.get_rank())
    count = options.rows * (WARM_UP + options.steps + 5)
    tokens = torch.randint(WORDS, (count, LENGTH + 1), generator=generator)
    loader, step = DataLoader(tokens, options.rows), build(name, options.rows)
    timed(step, iter(loader), 5)
    plain, watched = [timed(step, iter(loader), options.steps)], []
    for _ in range(options.rounds):
        with contextlib.chdir(folder), opwatch.Monitor() as monitor:
            batches = monitor.batches(loader)
            timed(step, batches, WARM_UP)
            watched.append(timed(step, batches, options.steps))
            collectives, size = own_collectives(step, batches)
        plain.append(timed(step, iter(loader), options.steps))
    cells = [name, *(f"{1000 * statistics.median(t[at] for t in plain):.0f}" for at in (0, 1))]
    for at in 0, 1:  # Each watched round is compared with the two around it.
        around = [(a[at] + b[at]) / 2 for a, b in itertools.pairwise(plain)]
        kept = [before / each[at] for before, each in zip(around, watched, strict=True)]
        cells.append(f"{statistics.median(kept):.3f} ({min(kept):.2f} to {max(kept):.2f})")
    return f"| {' | '.join(cells)} | {collectives}, of {size} bytes |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=ENGINES)
    parser.add_argument("--rows", type=int, default=4, help="sequences in each rank's batch")
    parser.add_argument("--steps", type=int, default=20, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    torch.set_num_threads(1)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be built in C++.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    lines = [
        "| Engine | Unwatched step, ms | Its CPU time, ms | Throughput kept, by wall time "
        "| By CPU time | Collectives added to a step |",
        "|---|---|---|---|---|---|",
    ]
    with tempfile.TemporaryDirectory() as folder:
        lines += [measure(name, options, folder) for name in options.engines]
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
