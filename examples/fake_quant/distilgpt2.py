"""Take distilgpt2 to 4-bit weights, list the layers that lose most, and train the loss back.

    pip install '.[examples]'
    python examples/fake_quant/distilgpt2.py

alice.txt is Lewis Carroll's "Alice's Adventures in Wonderland" (1865, public domain), from the
Canterbury Corpus, with one paragraph on each line. Its last tenth is held out.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opwatch

HERE = Path(__file__).parent
LENGTH = 128


def load_text(tokenizer, device):
    text = (HERE / "alice.txt").read_text(encoding="utf-8")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    cut = len(rows) * 9 // 10
    return rows[:cut], rows[cut:]


@torch.no_grad()
def held_out_loss(model, batches):
    model.eval()
    return torch.stack([model(rows, labels=rows).loss for rows in batches]).mean().item()


def train(model, optimizer, batches, steps):
    torch.manual_seed(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    model.train()
    for rows in batches:
        model(rows, labels=rows).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def print_worst_layers(run_dir):
    lines = (run_dir / "events-000.jsonl").read_text(encoding="utf-8").splitlines()
    stats = [event for event in map(json.loads, lines) if event["event"] == "quant_stats"]
    first = [event for event in stats if event["step"] == stats[0]["step"]]
    print("\nThe layers that lose most:")
    for event in sorted(first, key=lambda event: float(event["snr_db"]))[:5]:
        zeroed = f"{event['flushed_fraction']:.0%} flushed to zero"
        print(f"  {event['name']:44} {float(event['snr_db']):5.1f} dB  {zeroed}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--config", default=HERE / "int4.yaml")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text, held_out = load_text(AutoTokenizer.from_pretrained(args.model), device)
    order = torch.randperm(2 * args.steps + len(text), generator=torch.Generator().manual_seed(0))
    batches, held_out = text[order[: 2 * args.steps] % len(text)].split(2), held_out.split(1)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)

    # Any training on this book lowers its held-out loss, so a control trains in full precision.
    control = copy.deepcopy(model)
    print(f"float32, untrained:           {held_out_loss(control, held_out):.3f}")
    train(control, torch.optim.AdamW(control.parameters(), 1e-4, fused=True), batches, args.steps)
    print(f"float32, trained:             {held_out_loss(control, held_out):.3f}")
    with opwatch.Monitor(args.config, control) as monitor:
        loss = held_out_loss(control, monitor.batches(held_out, training=False))
    print(f"trained, then quantized:      {loss:.3f}")
    del control

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with opwatch.Monitor(args.config, model, optimizer) as monitor:
        loss = held_out_loss(model, monitor.batches(held_out, training=False))
        print(f"quantized, untrained:         {loss:.3f}")
        train(model, optimizer, monitor.batches(batches), args.steps)
        loss = held_out_loss(model, monitor.batches(held_out, training=False))
        print(f"quantized, trained that way:  {loss:.3f}")
    print_worst_layers(monitor.run_dir)


if __name__ == "__main__":
    main()
