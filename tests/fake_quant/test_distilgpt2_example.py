import re
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers.support import ROOT


def test_the_example_on_a_small_model_from_a_folder(capsys, monkeypatch):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    letters = {letter: number for number, letter in enumerate("zaeiou")}
    hf.GPT2Tokenizer(letters, []).save_pretrained("small")
    config = hf.GPT2Config(vocab_size=8, n_positions=128, n_embd=16, n_layer=2, n_head=1)
    hf.GPT2LMHeadModel(config).save_pretrained("small")
    monkeypatch.setattr("sys.argv", ["distilgpt2.py", "--model", "small", "--steps", "5"])
    runpy.run_path(str(ROOT / "examples/fake_quant/distilgpt2.py"), run_name="__main__")

    out = capsys.readouterr().out
    losses = {label: float(loss) for label, loss in re.findall(r"(.+): +(\d\.\d+)\n", out)}
    assert losses["quantized, trained that way"] < losses["quantized, untrained"]
    ratios = [float(ratio) for ratio in re.findall(r"param:\S+ +(\S+) dB", out)]
    assert len(ratios) == 5 and ratios == sorted(ratios)
    exported = load_file(next(Path("runs").glob("*/fake_quant/quantized.safetensors")))
    levels = [tensor for name, tensor in exported.items() if name.endswith("/levels")]
    assert [tensor.abs().max() for tensor in levels] == [7] * 8
