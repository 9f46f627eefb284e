import re
import runpy

import pytest
import torch

from helpers.support import ROOT


def test_the_example_on_a_small_model_from_a_folder(capsys, monkeypatch):
    hf = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    torch.manual_seed(0)
    letters = {letter: number for number, letter in enumerate("zaeiou")}
    hf.GPT2Tokenizer(letters, []).save_pretrained("small")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = hf.LlamaConfig(vocab_size=8, num_hidden_layers=1, initializer_range=0.2, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained("small")
    monkeypatch.syspath_prepend(folder := ROOT / "examples/fake_quant")
    monkeypatch.setattr("sys.argv", ["smollm2.py", "--model", "small", "--steps", "3"])
    runpy.run_path(str(folder / "smollm2.py"), run_name="__main__")

    out = capsys.readouterr().out
    losses = {label: float(loss) for label, loss in re.findall(r"(.+): +(\d+\.\d+)\n", out)}
    assert losses["that mix, trained"] < losses["budget spent by sweep"]
    assert losses["loaded by transformers"] == pytest.approx(losses["that mix, trained"], abs=2e-4)
    assert len(re.findall(r"param:\S+ +KL", out)) == 5
    # One of seven matrices has 8 bits, and each group has a float32 scale and a zero point.
    assert "takes 5.17 bits" in out
