"""Every release must resume from the checkpoint that record_lightning.py once stored in v1/."""

import runpy
from pathlib import Path

import lightning
import pytest
import torch
from safetensors.torch import load_file

import opwatch
from helpers.trainer_runs import steps, warnings
from opwatch.integrations.lightning import OpwatchCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SAMPLE = Path(__file__).with_name("v1") / "lightning.ckpt"
RECORDER = runpy.run_path(str(Path(__file__).with_name("record_lightning.py")))


def resume(checkpoint):
    """The scale and the state that the second epoch starts with."""
    callback, seen = OpwatchCallback(RECORDER["CONFIG"]), []

    class Look(lightning.Callback):
        def on_train_start(self, trainer, module):
            callback.monitor.plugin("fake_quant").export("scales.safetensors")
            seen.append(callback.monitor.state_dict())

    RECORDER["fit"]([callback, Look()], 5.0, 2, checkpoint)
    return load_file("scales.safetensors")["input:head/scale"].item(), seen[0]


def test_a_run_resumes_with_rank_0s_state():
    scale, state = resume(SAMPLE)
    stored, _ = torch.load(SAMPLE)["callbacks"]["opwatch"]["ranks"]
    assert scale == 2  # rank 0's features; rank 1's were 3
    assert state["plugins"]["tensor_stats"] == stored["plugins"]["tensor_stats"]
    assert len(state["plugins"]["tensor_stats"]["first"]["loss"]) == 2
    assert steps() == [2, 3]
    assert not warnings()


def test_a_newer_state_is_refused():
    checkpoint = torch.load(SAMPLE)
    assert checkpoint["callbacks"]["opwatch"]["version"] == 1
    checkpoint["callbacks"]["opwatch"]["version"] = 1000
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(opwatch.OpwatchError, match="version 1000"):
        resume("newer.ckpt")
