"""`monitor.state_dict()` secures the records of the steps that a resumed run will not repeat."""

import signal
from pathlib import Path

import pytest
import torch

import opwatch
from helpers.checking import Regressor, poisoned_batches
from helpers.dump_children import killed_after_a_checkpoint
from helpers.dump_support import in_children, rows
from helpers.support import read_events
from opwatch.files import parquet_parts


def test_a_kill_just_after_a_checkpoint_loses_nothing(device):
    assert in_children(killed_after_a_checkpoint, (device,)) == [-signal.SIGKILL]
    assert [(row["step"], row["id"]) for row in rows()] == [(n // 8, str(n)) for n in range(32)]
    assert [row["step"] for row in rows("run/dump/_params")] == [0, 1, 2]
    assert Path("run/text/part-000-00000").read_text().count("\n") == 32 + 3
    for records in rows("run/tensor_stats"), read_events("run", "tensor_stats"):
        assert [(r["step"], r["training"]) for r in records] == [(n, n < 3) for n in range(4)]


def test_a_checkpoint_waits_for_the_quantizers_statistics(device):
    model = Regressor(norm=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    quantized = {"every_steps": 1, "rules": [{"select": "param:head.weight"}]}
    with opwatch.Monitor({"run_dir": "run", "plugins": {"fake_quant": quantized}}) as monitor:
        for batch in poisoned_batches(device, count=3):
            model(batch["x"], batch["y"]).backward()
            if device.type == "cuda":
                torch.cuda._sleep(10**8)  # so that the results are late
            optimizer.step()
        monitor.state_dict()
        assert [event["step"] for event in read_events("run", "quant_stats")] == [0, 1, 2]


class Late:
    """Like a plugin that waits for a GPU, it tells of a step only when it has to."""

    def __init__(self, config, context):
        self.log, self.ended, self.checkpoints = context.log, [], 0

    @opwatch.hookimpl
    def on_step_end(self, step):
        self.ended.append(step.index)

    @opwatch.hookimpl
    def on_checkpoint(self):
        self.checkpoints += 1
        while self.ended:
            self.log.info("late", step=self.ended.pop(0))


def train(run_dir, data, saves, **plugins):
    """It takes a checkpoint after the backward of each batch whose number is in `saves`."""
    plugins |= {"late": {"use": Late}, "tensor_stats": {"format": "parquet"}}
    plugins["dump"] = {"fields": {"y": "module:head"}}
    model = Regressor(norm=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    settings = {"run_dir": run_dir, "sample_id": "id", "plugins": plugins}
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        for number, batch in enumerate(monitor.batches(data)):
            optimizer.zero_grad()
            model(batch["x"], batch["y"]).backward()
            if number in saves:
                monitor.state_dict()
            optimizer.step()
    return monitor


def test_skipping_a_step_and_asking_after_the_end_are_no_checkpoints():
    monitor = train("run", poisoned_batches("cpu", 2), (), nan_check={"action": "skip"})
    monitor.state_dict()
    assert [e["step"] for e in read_events("run", "step") if e["skipped"]] == [2]
    assert monitor.plugin("late").checkpoints == 0


def test_a_checkpoint_in_a_rewound_step_logs_the_earlier_ones():
    with pytest.raises(opwatch.NonFiniteError):
        train("run", poisoned_batches("cpu", 2), [3], nan_check={"mode": "replay"})
    assert [event["step"] for event in read_events("run", "late")] == [0, 1]


def test_a_checkpoint_in_every_step_changes_no_record_and_leaves_few_files(monkeypatch):
    monkeypatch.setattr(parquet_parts, "SMALL_GROUPS", 4)
    data = poisoned_batches("cpu", count=8)
    train("never", data, ())
    train("always", data, range(8))
    for folder in "dump", "tensor_stats":
        assert rows(f"always/{folder}") == rows(f"never/{folder}") != []
        assert len(list(Path("always", folder).iterdir())) == 2
