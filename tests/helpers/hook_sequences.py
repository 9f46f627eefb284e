"""Holds the hooks that fire in the tests of steps, loops and trainers to a recording.

After a deliberate change, run the tests in question in one process with
OPWATCH_RECORD_HOOKS=1, and read the difference in hook_sequences.json.
"""

import json
import os
from pathlib import Path

import pytest

import opwatch
import opwatch.monitor
from opwatch.config import PluginEntry, load_config

FILE = Path(__file__).with_suffix(".json")
RECORDED = json.loads(FILE.read_text()) if FILE.exists() else {}
COVERED = (
    "tests/steps/test_boundaries.py",
    "tests/steps/test_modes.py",
    "tests/nan_check/test_loops.py",
    "tests/nan_check/test_odd_loops.py",
    "tests/nan_check/test_replay.py",
    "tests/integrations/test_accelerate.py",
    "tests/integrations/test_hugging_face.py",
    "tests/integrations/test_lightning.py",
    "tests/integrations/test_mixed_precision.py",
)
_words = []


class Recorder:
    """Comes first, so that it hears of a hook in which another plugin raises."""

    def __init__(self, config, context):
        self._context = context
        context.want_rewinds(False)

    @opwatch.hookimpl
    def on_start(self):
        _words.append("start")

    @opwatch.hookimpl
    def on_hand_over(self):
        _words.append("fetch")

    @opwatch.hookimpl
    def on_step_begin(self, step):
        _words.append(f"{'again' if step.replaying else 'begin'}:{step.index}")

    @opwatch.hookimpl
    def on_batch(self, batch):
        name = f":{batch.ids[0]}" if batch.ids else ""
        _words.append(f"{'batch' if self._context.training else 'held-out'}{name}")

    @opwatch.hookimpl
    def on_evaluation(self):
        _words.append("evaluated")

    @opwatch.hookimpl
    def before_update(self, step):
        _words.append(f"update:{len(step.passes)}")

    @opwatch.hookimpl
    def on_step_end(self, step):
        _words.append(f"{'skipped' if step.skipped else 'end'}:{step.index}/{len(step.batches)}")

    @opwatch.hookimpl
    def on_checkpoint(self):
        _words.append("checkpoint")

    @opwatch.hookimpl
    def on_close(self, error):
        _words.append(f"close:{type(error).__name__}" if error else "close")


def _with_recorder(config):
    settings = load_config(config)
    entry = PluginEntry("recorder", f"{__name__}:Recorder", Recorder, None)
    return settings.model_copy(update={"plugins": {"recorder": entry} | settings.plugins})


@pytest.fixture(autouse=True)
def hooks_fire_as_recorded(request, monkeypatch):
    test = request.node.nodeid
    on_cpu = not request.node.get_closest_marker("gpu")
    recording = on_cpu and "OPWATCH_RECORD_HOOKS" in os.environ and test.startswith(COVERED)
    if not (recording or test in RECORDED):
        yield
        return
    _words.clear()
    monkeypatch.setattr(opwatch.monitor, "load_config", _with_recorder)
    yield
    if not recording:
        fired = " ".join(_words)
        assert fired == RECORDED[test], f"\nrecorded: {RECORDED[test]}\nfired:    {fired}"
    elif _words:
        RECORDED[test] = " ".join(_words)
        FILE.write_text(json.dumps(RECORDED, indent=0, sort_keys=True) + "\n")
