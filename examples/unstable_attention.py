"""Train a small character model whose attention logits grow until a plain softmax overflows.

    opwatch run -c configs/report.yaml examples/unstable_attention.py
    opwatch report runs/unstable --html report.html

Nothing is planted: the learning rate warms up too far, and the softmax keeps its maximum in.
"""

import argparse
import inspect

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

WIDTH, HEADS, LENGTH = 64, 4, 48


class Softmax(nn.Module):
    def forward(self, logits):
        weights = logits.exp().tril() + 1e-9 * torch.eye(LENGTH)
        return weights / weights.sum(-1, keepdim=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.softmax = Softmax()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = self.softmax(q @ k.mT / q.size(-1) ** 0.5) @ v
        return x + self.mlp(x + attended.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.position))


def main():
    torch.manual_seed(0)
    text = " ".join(inspect.getsource(argparse).split()).encode()
    samples = [
        {"id": at, "tokens": torch.tensor(list(text[at : at + LENGTH + 1]))}
        for at in range(0, len(text) - LENGTH, 16)
    ]
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    warm_up = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.03)
    for batch in DataLoader(samples, batch_size=16, shuffle=True):
        tokens = batch["tokens"]
        loss = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        warm_up.step()


if __name__ == "__main__":
    main()
