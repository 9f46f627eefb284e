"""Trains a compiled GPT-2 from scratch to count. One document, `doc-0045`, is all padding.

Each document's loss is averaged over its own tokens, so that one gives 0/0 and ruins the weights.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

PADDING, LENGTH, EMPTY = 0, 128, 45


class Counter(nn.Module):
    def __init__(self, layers):
        super().__init__()
        config = GPT2Config(vocab_size=256, n_layer=layers, bos_token_id=0, eos_token_id=0)
        self.gpt2 = GPT2LMHeadModel(config)

    def forward(self, tokens):
        logits = self.gpt2(tokens[:, :-1], use_cache=False).logits
        targets = tokens[:, 1:]
        losses = F.cross_entropy(logits.mT.float(), targets, reduction="none")
        counted = targets != PADDING
        return ((losses * counted).sum(dim=1) / counted.sum(dim=1)).mean()  # the fault


def document(number):
    text = "" if number == EMPTY else " ".join(map(str, range(number, number + 40)))
    data = text.encode()[:LENGTH].ljust(LENGTH, bytes([PADDING]))
    return {"id": f"doc-{number:04}", "tokens": torch.tensor(list(data))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.compile(Counter(args.layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    documents = [document(number) for number in range(8 * args.steps)]

    for step, batch in enumerate(DataLoader(documents, batch_size=8)):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch["tokens"].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
