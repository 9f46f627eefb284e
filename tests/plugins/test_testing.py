from pathlib import Path

import pydantic
import pytest
import torch

import opwatch
from helpers.probes import Net, Story, numbered_batches
from opwatch.testing import run_plugin
from opwatch_plugins.tensor_stats import TensorStats


class OpCounter:
    class Config(pydantic.BaseModel):
        phase: str = "forward"

    def __init__(self, config, context):
        self.config, self.context, self.seen = config, context, 0

    @opwatch.hookimpl
    def on_op(self, op):
        self.seen += op.phase == self.config.phase

    @opwatch.hookimpl
    def on_step_end(self, step):
        self.context.log.info("op_count", seen=self.seen, loss=step.losses[0])


def test_it_returns_calls_and_events():
    random = torch.get_rng_state()
    result = run_plugin(OpCounter, {"phase": "backward"})
    ops = [call.arguments["op"] for call in result.calls if call.hook == "on_op"]
    assert [op.module for op in ops if op.name == "aten.relu"] == ["1"] * 3
    assert result.plugin.seen == sum(op.phase == "backward" for op in ops) > 0
    assert [call.step for call in result.calls if call.hook == "on_step_end"] == [0, 1, 2]
    assert [(e["event"], e["step"]) for e in result.events] == [("op_count", n) for n in range(3)]
    assert result.events[-1]["seen"] == result.plugin.seen
    assert torch.equal(random, torch.get_rng_state())
    assert not list(Path().iterdir())
    torch.rand(1)
    assert run_plugin(OpCounter).events[-1]["loss"] == result.events[-1]["loss"]


def test_the_callers_model_batches_and_settings():
    result = run_plugin(
        Story,
        model=Net(),
        batches=numbered_batches(2),
        loss=lambda model, batch: model(batch["x"]).sum(),
        settings={"sample_id": "id"},
    )
    assert result.plugin.text == "begin 0, batch 0, update, end 0, begin 1, batch 10, update, end 1"
    hooks = ["on_step_begin", "on_batch", "before_update", "on_step_end"]
    assert [call.hook for call in result.calls] == hooks * 2


def test_a_kept_folder_gives_only_the_latest_events():
    for _ in range(2):
        assert len(run_plugin(OpCounter, settings={"run_dir": "kept"}).events) == 3
    assert Path("kept/events-000.jsonl").exists()


def test_options_and_hooks_are_checked_as_in_a_run():
    class Misspelt(OpCounter):
        @opwatch.hookimpl
        def on_stop(self): ...

    with pytest.raises(opwatch.ConfigError, match="unknown key 'fase'; did you mean 'phase'"):
        run_plugin(OpCounter, {"fase": "backward"})
    with pytest.raises(opwatch.ConfigError, match=r"Misspelt\.on_stop is not a hook"):
        run_plugin(Misspelt)


def test_options_may_be_the_plugins_config():
    options = OpCounter.Config(phase="backward")
    result = run_plugin(OpCounter, options)
    assert result.plugin.config is options
    assert result.plugin.seen == run_plugin(OpCounter, {"phase": "backward"}).plugin.seen
    built_in = TensorStats.Config(select=["loss"], every_steps=2)
    events = run_plugin(TensorStats, built_in).events
    assert [(e["name"], e["step"]) for e in events] == [("loss", 0), ("loss", 2)]
    for wrong in built_in, OpCounter.Config, "backward":
        with pytest.raises(opwatch.ConfigError, match=r"an instance of OpCounter\.Config, not"):
            run_plugin(OpCounter, wrong)


def test_the_default_batches_suit_the_models_dtype():
    result = run_plugin(OpCounter, model=torch.nn.Linear(8, 1).bfloat16())
    assert [event["step"] for event in result.events] == [0, 1, 2]


def test_what_it_cannot_run_is_refused():
    with pytest.raises(opwatch.ConfigError, match="needs a parameter"):
        run_plugin(OpCounter, model=torch.nn.ReLU())
    with pytest.raises(opwatch.ConfigError, match="runs one plugin"):
        run_plugin(OpCounter, settings={"plugins": {"nan_check": {}}})
