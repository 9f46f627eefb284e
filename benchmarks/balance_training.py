"""Train on two CPU ranks with balance, and with the usual cures for uneven data.

torchrun --standalone --nproc-per-node 2 benchmarks/balance_training.py padded|packed|even|shards

padded, packed  rank 0's sequences are three times as long as rank 1's; tokens a second
even            equal batches, sized for steps of 100 ms; balance's overhead when nothing moves
shards          rank 0 has three times as many samples as rank 1, which hangs plain DDP
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections import defaultdict

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DistributedSampler

import opwatch

BATCH, WIDTH, VOCABULARY = 16, 128, 256
TOKENS = {"length": "lengths", "weight_by": "tokens"}
PAD = {"pad": {"tokens": 0, "labels": -100}}


class Model(nn.Module):
    """A causal transformer that takes padded rows, or packed tokens with their lengths."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(3))
        self.mlp = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(3)
        )

    def forward(self, batch):
        x = self.embed(batch["tokens"])
        for qkv, mlp in zip(self.qkv, self.mlp, strict=True):
            mixed = qkv(F.layer_norm(x, [WIDTH]))
            if x.dim() == 2:
                x = x + torch.cat([attend(m[None])[0] for m in mixed.split(batch["lengths"])])
            else:
                x = x + attend(mixed)
            x = x + mlp(F.layer_norm(x, [WIDTH]))
        return F.cross_entropy(self.head(x).flatten(0, -2), batch["labels"].flatten())


def attend(mixed):
    heads = (part.unflatten(2, (4, -1)).transpose(1, 2) for part in mixed.chunk(3, 2))
    return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


def make_shards(case, steps):
    rng = np.random.default_rng(0)

    def shard(count, median, sigma=0.5):
        lengths = rng.lognormal(np.log(median), sigma, count).round().clip(2, 512).astype(int)
        return [torch.from_numpy(rng.integers(1, VOCABULARY, length)) for length in lengths]

    if case == "even":
        length = length_for_step_of(0.1)
        return [shard(steps * BATCH, length, sigma=0) for _ in range(2)]
    if case == "shards":
        return [shard(steps * BATCH + 1, 64), shard(steps * BATCH // 3, 64)]
    return [shard(steps * BATCH, 72), shard(steps * BATCH, 24)]


def length_for_step_of(seconds):
    length = torch.tensor(64.0)
    for _ in range(3):
        batch = collate([torch.ones(int(length), dtype=torch.long)] * BATCH, packed=False)
        length *= seconds / (epoch("even", "no balancing", [batch] * 4, None)[0] / 4)
        dist.broadcast(length, 0)
    return int(length)


def collate(rows, packed):
    lengths, labels = [len(row) for row in rows], [row.roll(-1) for row in rows]
    if packed:
        return {"tokens": torch.cat(rows), "labels": torch.cat(labels), "lengths": lengths}
    labels = pad_sequence(labels, batch_first=True, padding_value=-100)
    return {"tokens": pad_sequence(rows, batch_first=True), "labels": labels, "lengths": lengths}


def make_loader(case, method, shards):
    rows = shards[dist.get_rank()]
    if method == "DistributedSampler":  # it needs every rank to reach all the data
        every = [row for shard in shards for row in shard]
        rows = [every[index] for index in DistributedSampler(every)]
    chunks = (rows[start : start + BATCH] for start in range(0, len(rows), BATCH))
    return [collate(chunk, case in ("packed", "shards")) for chunk in chunks]


def make_config(case, method, run_dir):
    options = {**TOKENS, "strategy": method.removeprefix("balance: ")}
    if case in ("padded", "even"):
        return {"run_dir": run_dir, "plugins": {"balance": {**options, **PAD, "padded": True}}}
    ragged = {key: {"lengths": "lengths"} for key in ("tokens", "labels")}
    return {"run_dir": run_dir, "ragged": ragged, "plugins": {"balance": options}}


def epoch(case, method, loader, run_dir):
    """The seconds of one epoch, the samples used on all ranks, and the seconds of each fetch."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer, samples, balance = torch.optim.SGD(model.parameters(), lr=0.01), 0, None
    with contextlib.ExitStack() as stack:
        if method.startswith("balance"):
            config = make_config(case, method, run_dir)
            monitor = stack.enter_context(opwatch.Monitor(config, model, optimizer))
            list(monitor.batches([]))  # makes the process group, which a job does only once
            loader, balance = monitor.batches(loader), monitor.plugin("balance")
        dist.barrier()
        start = asked = time.perf_counter()
        fetches = []
        with Join([model]) if method == "Join" else contextlib.nullcontext():
            for batch in loader:
                fetches.append(time.perf_counter() - asked)
                optimizer.zero_grad()
                (model(batch) * (balance.loss_weight if balance else 1)).backward()
                optimizer.step()
                samples += 0 if balance and balance.borrowed else len(batch["lengths"])
                asked = time.perf_counter()
        dist.all_reduce(total := torch.tensor(samples))
        seconds, fetches = time.perf_counter() - start, torch.tensor(fetches)
        if balance:  # the rank that asks last waits for nobody, and the step waits for it
            dist.all_reduce(fetches, dist.ReduceOp.MIN)
        return seconds, total.item(), fetches.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("case", choices=["padded", "packed", "even", "shards"])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    methods = {
        "even": ["no balancing", "Join", "balance: even", "balance: cost"],
        "shards": ["Join", "DistributedSampler", "balance: even", "balance: cost"],
    }.get(args.case, ["no balancing", "Join", "DistributedSampler", "balance: cost"])
    shards = make_shards(args.case, args.steps)
    loaders = {method: make_loader(args.case, method, shards) for method in methods}
    times, fetches, used = defaultdict(list), defaultdict(list), {}
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(run_dir := [folder])
        epoch(args.case, methods[-1], loaders[methods[-1]][:2], run_dir[0])  # warms up
        for _ in range(args.rounds):  # interleaved, so that drift hits all methods alike
            for method in methods:
                seconds, used[method], each = epoch(args.case, method, loaders[method], run_dir[0])
                times[method].append(seconds)
                fetches[method] += each
        dist.barrier()
    if dist.get_rank() == 0:
        report(args, shards, times, used, fetches)
    dist.destroy_process_group()


def report(args, shards, times, used, fetches):
    tokens, samples = sum(len(row) for shard in shards for row in shard), sum(map(len, shards))
    baseline = next(iter(times.values()))
    step = statistics.median(baseline) / args.steps * 1e3
    print(f"{args.case}: {step:.0f} ms a step in the first row, torch {torch.__version__}")
    for method, seconds in times.items():
        ratios = [base / own for base, own in zip(baseline, seconds, strict=True)]
        print(
            f"  {method:20}{tokens / statistics.median(seconds):7.0f} tokens/s, "
            f"{statistics.median(ratios):.3f} of the first row ({min(ratios):.3f} to "
            f"{max(ratios):.3f}), {used[method]} of {samples} samples, "
            f"{statistics.median(fetches[method]) * 1e3:.2f} ms to fetch a batch"
        )


if __name__ == "__main__":
    main()
