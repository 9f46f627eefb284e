"""Train a small language model on uneven shards of text, and check every step's gradient.

    torchrun --standalone --nproc-per-node 3 examples/uneven_shards.py [--device cuda]

Each rank has a shard of another size, with lines of very different lengths. Afterwards rank 0
trains a plain copy of the model on all the lines of each step, and compares the gradients.
"""

import argparse
import copy
import inspect
import os
import textwrap

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import opwatch

BATCH_SIZE, WIDTH, LONGEST = 8, 32, 96
CONFIG = {
    "sample_content": "text",
    "plugins": {
        "balance": {
            "strategy": "cost",
            "mask": "mask",
            "padded": True,
            "weight_by": "tokens",
            "pad": {"inputs": 0, "mask": 0, "targets": -100},
        }
    },
}


class ByteModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, inputs):
        length = inputs.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=inputs.device).triu(1)
        hidden = self.tokens(inputs) + self.positions.weight[:length]
        return self.head(self.block(hidden, future, is_causal=True))


def collate(lines):
    rows = [torch.tensor(list(line.encode()[:LONGEST])) for line in lines]
    targets = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=-100)
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    return {"text": lines, "inputs": inputs, "targets": targets, "mask": targets != -100}


def mean_loss(model, batch, device):
    logits = model(batch["inputs"].to(device))
    return F.cross_entropy(logits.flatten(0, 1), batch["targets"].to(device).flatten())


def make_shards(world):
    """Lines of Python's own `textwrap` module. Rank 0 gets the most, and the longest."""
    lines = [line.strip() for line in inspect.getsource(textwrap).splitlines()]
    lines = sorted([line for line in lines if len(line) > 1][:150], key=len, reverse=True)
    cuts = [round(len(lines) * (rank / world) ** 0.5) for rank in range(world + 1)]
    return [lines[cuts[rank] : cuts[rank + 1]] for rank in range(world)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = torch.device(parser.parse_args().device)
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, shards = dist.get_rank(), make_shards(dist.get_world_size())

    torch.manual_seed(0)
    reference = ByteModel().to(device, torch.float64)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loader = DataLoader(shards[rank], BATCH_SIZE, collate_fn=collate)

    gradients = []
    with opwatch.Monitor(CONFIG, model, optimizer) as monitor:
        for batch in monitor.batches(loader):
            loss = mean_loss(model, batch, device) * monitor.plugin("balance").loss_weight
            optimizer.zero_grad()
            loss.backward()
            gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
            optimizer.step()

    if rank == 0:
        print(f"lines in each shard: {[len(shard) for shard in shards]}")
        compare_with_one_process(reference, shards, gradients, device)
    dist.destroy_process_group()


def compare_with_one_process(model, shards, gradients, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    starts = range(0, max(map(len, shards)), BATCH_SIZE)
    for step, (start, distributed) in enumerate(zip(starts, gradients, strict=True)):
        lines = [line for shard in shards for line in shard[start : start + BATCH_SIZE]]
        loss = mean_loss(model, collate(lines), device)
        optimizer.zero_grad()
        loss.backward()
        gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
        error = (gradient - distributed).abs().max().item()
        print(f"step {step:2}: {len(lines):2} lines, loss {loss:.3f}, gradient error {error:.1e}")
        if not error < 1e-12:
            raise SystemExit("the gradients differ")
        optimizer.step()
    print(f"all {len(gradients)} steps match the single-process gradient")


if __name__ == "__main__":
    main()
