"""Time a sweep against plain forward passes on the CPU, and watch its memory as tensors are added.

python benchmarks/fake_quant_sweep.py
"""

import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opwatch

MODEL = "distilbert/distilgpt2"
BOOK = Path(__file__).parent.parent / "examples/fake_quant/alice.txt"


def seconds(function):
    """Of the processor, which other processes disturb less than the clock's."""
    start = time.process_time()
    function()
    return time.process_time() - start


@torch.no_grad()
def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    text = BOOK.read_text(encoding="utf-8")[:2000]
    rows = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :128]

    def forward():
        model(rows, labels=rows)

    forward()
    print("| Tensors | Forward passes' time, for each | Peak memory, MiB |\n|---|---|---|")
    for blocks, tensors in ("0", 4), ("[0-2]", 12), ("*", 24):
        plain = sum(seconds(forward) for _ in range(3)) / 3
        rule = {"select": f"param:*.h.{blocks}.*.c_*.weight", "bits": 4, "axis": 1}
        options = {"rules": [rule], "sweep": {"batches": 1}, "apply": False}
        with TemporaryDirectory() as folder:
            config = {"run_dir": folder, "plugins": {"fake_quant": options}}
            with opwatch.Monitor(config, model):
                # The second call is like the first, but for the sweep.
                swept = seconds(forward) - seconds(forward)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"| {tensors} | {swept / plain / tensors:.2f} | {peak:,.0f} |")


if __name__ == "__main__":
    main()
