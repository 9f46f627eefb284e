"""Export a pretrained model to compressed-tensors, and compare what loads with the simulation.

python benchmarks/fake_quant_export.py [--model NAME]
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import opwatch

BOOK = Path(__file__).parent.parent / "examples/fake_quant/alice.txt"
ALL = {"select": "param:*_proj.weight", "bits": 4}
RULES = {
    "int4, groups of 64": ALL | {"group_size": 64},
    "int4, groups of 64, zero points": ALL | {"group_size": 64, "symmetric": False},
    # SmolLM2's other matrices have 576 inputs.
    "int4, groups of 128, `down_proj`": ALL
    | {"select": "param:*down_proj.weight", "group_size": 128},
}


@torch.no_grad()
def measure(model, tokens, rule, folder):
    config = {"run_dir": folder / "run", "plugins": {"fake_quant": {"rules": [rule]}}}
    with opwatch.Monitor(config, model) as monitor:
        simulated = model(tokens).logits
        saved = monitor.plugin("fake_quant").export(folder / "model", format="compressed-tensors")
    loaded = AutoModelForCausalLM.from_pretrained(saved)(tokens).logits
    share = (loaded - simulated).norm() / (model(tokens).logits - simulated).norm()
    stored = load_file(saved / "model.safetensors")
    packed = tuple(key.removesuffix("_packed") for key in stored if key.endswith("_packed"))
    size = sum(tensor.nbytes for key, tensor in stored.items() if key.startswith(packed))
    return 8 * size / sum(model.get_parameter(key).numel() for key in packed), share.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = BOOK.read_text(encoding="utf-8")[:2000]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :128]
    print("| Weights | Bits on disk | Difference |\n|---|---|---|")
    for label, rule in RULES.items():
        with TemporaryDirectory() as folder:
            bits, share = measure(model, tokens, rule, Path(folder))
        print(f"| {label} | {bits:.2f} | {share:.4%} |")


if __name__ == "__main__":
    main()
