"""The Accelerate loop of docs/trainers.md. A step holds two batches of two samples."""

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import opwatch
from helpers.checking import MODES, same_state
from helpers.support import read_events
from helpers.trainer_runs import (
    DUMPED,
    QUANTIZED,
    Net,
    Samples,
    config,
    dumped,
    observers,
    steps,
    warnings,
)


def train(settings, data, resume_at=0, save_at=None):
    """`resume_at` and `save_at` count batches."""
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Net(dropout=0)
    model, optimizer, loader, held_out = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.01),
        DataLoader(data, 2),
        DataLoader(Samples(3), 2),
    )
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        accelerator.register_for_checkpointing(monitor)
        if resume_at:
            accelerator.load_state("checkpoint")
            loader = accelerator.skip_first_batches(loader, resume_at)
        for done, batch in enumerate(monitor.batches(loader), resume_at + 1):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["x"], batch["labels"])["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if done == save_at:
                accelerator.save_state("checkpoint")
        with torch.no_grad():
            for batch in monitor.batches(held_out, training=False):
                model.eval()(batch["x"], batch["labels"])
    return model, monitor


def test_steps_ids_and_a_resume_in_mid_epoch():
    plugins = {"fake_quant": QUANTIZED, "dump": DUMPED}
    expected, whole = train(config("whole", **plugins), Samples(14), save_at=4)
    assert dumped("whole") == {0: [0, 1, 2, 3], 1: [4, 5, 6, 7], 2: [8, 9, 10, 11], 3: [12, 13]}
    assert dumped("whole", training=False) == {4: [0, 1, 2]}
    resumed, rest = train(config(**plugins), Samples(14), resume_at=4)
    assert steps() == [2, 3]
    assert same_state([resumed], [expected])
    assert observers(rest) == observers(whole)
    assert not warnings()


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_step_is_skipped(mode):
    model, _ = train(config(nan_check={"mode": mode, "action": "skip"}), Samples(bad=[11]))
    [found] = read_events("run", "nonfinite")
    assert (found["step"], found["op"], found["samples"]) == (2, "aten.log", ["doc-11"])
    twin, _ = train(config("twin"), [s for n, s in enumerate(Samples()) if n // 4 != 2])
    assert same_state([model], [twin])


@pytest.mark.parametrize("bad", [5, 12, 15])
def test_a_replayed_step_names_its_op_also_at_the_end_of_the_loader(bad):
    with pytest.raises(opwatch.NonFiniteError) as raised:
        train(config(nan_check={"mode": "replay"}), Samples(bad=[bad]))
    found = raised.value.finding
    assert (found.step, found.op, found.samples) == (bad // 4, "aten.log", [f"doc-{bad}"])
