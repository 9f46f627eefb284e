"""Find which of SmolLM2's layers need 8 bits, train that mix, and save a model that loads.

    pip install '.[examples]'
    python examples/fake_quant/smollm2.py

It reads the same book as distilgpt2.py, and holds out its last tenth.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
import yaml
from distilgpt2 import held_out_loss, load_text, train
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

import opwatch

HERE = Path(__file__).parent


def config_of(rules, **options):
    return {"plugins": {"fake_quant": {"rules": rules, **options}}}


def sweep(model, rules, batches, bits):
    """Measure each layer, and have the report spend the budget."""
    config = config_of(rules, apply=False, sweep={"batches": len(batches)})
    with opwatch.Monitor(config, model) as monitor:
        held_out_loss(model, monitor.batches(batches, training=False))
    command = [sys.executable, "-m", "opwatch", "report", monitor.run_dir, "--bits", str(bits)]
    report = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True)
    print(f"For all the layers and rules: opwatch report {monitor.run_dir} --bits {bits}")
    return json.loads(report.stdout)["sweeps"][0]


def rules_by_snr(tensors, rules, bits):
    """The same budget, spent on the layers with the lowest signal-to-noise ratios."""
    left, wider = sum(each["elements"] * (bits - each["bits"]) for each in tensors), []
    for tensor in sorted(tensors, key=lambda each: float(each["snr_db"])):
        if 0 < (cost := tensor["elements"] * (8 - tensor["bits"])) <= left:
            wider.append(rules[tensor["rule"]] | {"select": tensor["name"], "bits": 8})
            left -= cost
    return wider + rules


def quantized_loss(model, rules, held_out):
    with opwatch.Monitor(config_of(rules), model) as monitor:
        return held_out_loss(model, monitor.batches(held_out, training=False))


def bits_on_disk(folder, tensors):
    """For each quantized weight, with its share of the scales and zero points."""
    prefixes = tuple(each["name"].removeprefix("param:") for each in tensors)
    with safe_open(folder / "model.safetensors", "pt") as file:
        keys = [key for key in file.keys() if key.startswith(prefixes)]  # noqa: SIM118
        size = sum(file.get_tensor(key).nbytes for key in keys)
    return 8 * size / sum(each["elements"] for each in tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--config", type=Path, default=HERE / "smollm2.yaml")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=float, default=5, help="the average for a quantized weight")
    parser.add_argument("--sweep-rows", type=int, default=1, help="of 128 tokens each")
    parser.add_argument("--held-out-rows", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/smollm2-mixed"))
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text, held_out = load_text(tokenizer, device)
    held_out = held_out[: args.held_out_rows].split(8)
    order = torch.randperm(2 * args.steps + len(text), generator=torch.Generator().manual_seed(0))
    text = text[order % len(text)]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    rules = yaml.safe_load(args.config.read_bytes())["plugins"]["fake_quant"]["rules"]

    found = sweep(model, rules, text[-args.sweep_rows :].split(2), args.bits)
    for tensor in found["tensors"][:5]:
        print(f"  {tensor['name']:50} KL {float(tensor['kl']):.4f}")
    chosen, by_snr = found["budget"]["rules"], rules_by_snr(found["tensors"], rules, args.bits)
    print(f"float32:                  {held_out_loss(model, held_out):.4f}")
    print(f"the config's rules:       {quantized_loss(model, rules, held_out):.4f}")
    print(f"budget spent by SNR:      {quantized_loss(model, by_snr, held_out):.4f}")
    print(f"budget spent by sweep:    {quantized_loss(model, chosen, held_out):.4f}")

    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    config = config_of(chosen, export="compressed-tensors", export_path=args.out)
    with opwatch.Monitor(config, model, optimizer) as monitor:
        train(model, optimizer, monitor.batches(text[: 2 * args.steps].split(2)), args.steps)
        loss = held_out_loss(model, monitor.batches(held_out, training=False))
    print(f"that mix, trained:        {loss:.4f}")
    tokenizer.save_pretrained(args.out)
    loaded = AutoModelForCausalLM.from_pretrained(args.out).to(device)
    print(f"loaded by transformers:   {held_out_loss(loaded, held_out):.4f}")
    print(
        f"{args.out} takes {bits_on_disk(args.out, found['tensors']):.2f} bits a quantized weight"
    )


if __name__ == "__main__":
    main()
