import json
from pathlib import Path

import pytest

pytest.importorskip("trl")

import opwatch
from helpers import trl_runs
from helpers.support import read_events
from helpers.trl_runs import BAD
from opwatch.integrations.transformers import OpwatchCallback

SKIP = {"nan_check": {"mode": "replay", "action": "skip"}}
SCRIPT = """
import json, pathlib
from helpers import trl_runs
trainer = trl_runs.sft(40, packing=True, max_length=20, save_strategy="epoch")
trainer.train()
assert all(each.isfinite().all() for each in trainer.model.parameters())
rows = list(trainer.train_dataset["input_ids"])
pathlib.Path("ran.json").write_text(json.dumps([trainer.state.global_step, rows]))
"""


def test_an_unchanged_script_with_packing(opwatch_run):
    Path("watch.yaml").write_text(
        json.dumps({"run_dir": "run", "sample_id": "id", "plugins": SKIP})
    )
    Path("train.py").write_text(SCRIPT)
    status, _, stderr = opwatch_run("train.py")
    assert status == 0, stderr
    steps, rows = json.loads(Path("ran.json").read_text())
    [found] = read_events("run", "nonfinite")
    assert (found["op"], found["action"]) == ("aten.div", "skip")
    [index], [span] = found["dataset_indices"], found["spans"]
    document = "".join(trl_runs.TOKENS[n] for n in rows[index][span["start"] : span["stop"]])
    assert document == span["text"] == trl_runs.text(BAD) + "<eos>"
    assert f"index {index} of trainer.train_dataset" in found["message"]
    assert [each["step"] for each in read_events("run", "step")] == list(range(steps))
    assert Path(f"out/checkpoint-{steps}/opwatch-000.pt").exists()
    [warning] = read_events("run", "selector_unmatched")
    assert "packing joins the samples" in warning["message"]
    stored = opwatch.load_run("run").sql("SELECT dataset_indices, spans FROM findings").fetchall()
    assert stored == [([index], [span])]


@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (lambda: trl_runs.sft(padding_free=True, max_length=None), "every_op"),
        (trl_runs.dpo, "replay"),
        (trl_runs.grpo, "replay"),
    ],
    ids=["sft", "dpo", "grpo"],
)
def test_the_callback_names_the_sample(make, mode):
    trainer = make()
    plugins = {"nan_check": {"mode": mode, "action": "skip"}}
    config = {"run_dir": "run", "sample_id": "id", "plugins": plugins}
    trainer.add_callback(OpwatchCallback(config, trainer))
    trainer.train()
    [found] = read_events("run", "nonfinite")
    assert (found["op"], found["whole_batch"]) == ("aten.div", False), found["message"]
    assert (found["samples"], found["dataset_indices"]) == ([f"doc-{BAD}"], [BAD])
    assert "~" in found["spans"][0]["text"]
