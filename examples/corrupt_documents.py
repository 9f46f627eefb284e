"""Fine-tunes distilgpt2 on Python's language reference, in which five documents are corrupt.

    opwatch run -c configs/spike_check.yaml examples/corrupt_documents.py

The script has no monitoring of its own, and its loss curve shows next to nothing.
"""

import argparse
import base64
import codecs
import random
import string
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling


def shuffled_words(text, draw):
    return " ".join(draw.sample(text.split(), len(text.split())))


def binary_attachment(text, draw):
    return base64.b64encode(draw.randbytes(len(text))).decode()


def wrong_encoding(text, draw):
    return codecs.encode(text, "rot13")


def bad_scan(text, draw):
    return "".join(draw.choice(string.ascii_letters) if draw.random() < 0.3 else c for c in text)


def backwards(text, draw):
    return text[::-1]


FAULTS = (shuffled_words, binary_attachment, wrong_encoding, bad_scan, backwards)


def documents(count, seed):
    """Paragraphs, and the index of each corrupt one with its fault."""
    draw = random.Random(seed)
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    texts = draw.sample(sorted({each for each in paragraphs if len(each.split()) >= 50}), count)
    corrupt = dict(zip(draw.sample(range(count), len(FAULTS)), FAULTS, strict=True))
    for index, fault in corrupt.items():
        texts[index] = fault(texts[index], draw)
    return texts, corrupt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--documents", type=int, default=160)
    parser.add_argument("--tokens", type=int, default=96, help="to keep of each document")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    texts, corrupt = documents(args.documents, args.seed)
    for index, fault in sorted(corrupt.items()):
        print(f"document {index} is corrupt: {fault.__name__}")

    torch.manual_seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    dataset = [tokenizer(text, truncation=True, max_length=args.tokens) for text in texts]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=collate)

    for epoch in range(args.epochs):
        for batch in loader:
            loss = model(**batch.to(device)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            print(f"epoch {epoch}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
