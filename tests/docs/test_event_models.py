"""The event models describe what is logged: every name, and the fields of real runs."""

import ast
import dataclasses
import re
from collections import defaultdict

import pytest
import torch
from torch import nn

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.support import ROOT, read_events
from opwatch.encoding import plain
from opwatch.events.models import Common, Nonfinite
from opwatch.plugin import Finding
from references.models import CORE, built_in_plugins, event_models

# structlog's methods, and the source's wrappers around them.
LOGGING_CALL = re.compile(r"_?(log|debug|info|warn\w*|error|critical|Event)")


@pytest.fixture(scope="module")
def models():
    return {name: m for owned in event_models().values() for name, m in owned.items()}


def logged_names(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Call(
                    func=ast.Name(id=function) | ast.Attribute(attr=function),
                    args=[ast.Constant(value=str(name)), *_],
                ) if LOGGING_CALL.fullmatch(function) and name.isidentifier():
                    yield name


def test_every_logged_name_has_a_model_and_every_model_is_logged():
    owners = event_models()
    core = set(owners[CORE])
    logged = set(logged_names(ROOT / "monitor/opwatch"))
    assert logged - core == set()
    for plugin in built_in_plugins():
        names = set(logged_names(ROOT / "plugins/opwatch_plugins" / plugin.name))
        assert names - core == set(owners.get(plugin.name, ()))
        logged |= names
    assert core - logged == set()


def test_a_finding_has_the_fields_of_its_event():
    fields = {field.name for field in dataclasses.fields(Finding)} - {"step", "rank"}
    assert fields == Nonfinite.model_fields.keys() - {"event", "level", "message"}


def check(models, run_dir):
    """Validates a run's events, and returns the names of the fields that each kind had."""
    seen = defaultdict(set)
    for event in read_events(run_dir):
        described = {}
        for model in (Common, models[event["event"]]):
            described |= plain(model.model_validate(event).model_dump(exclude_unset=True))
        assert described == event  # so no field is unknown to the model, and none was converted
        seen[event["event"]] |= event.keys()
    return seen


def make_batches(count, size=4, bad=None):
    torch.manual_seed(0)
    batches = [
        {"x": torch.randn(size, 3), "id": [f"s{step}-{row}" for row in range(size)], "note": "n"}
        for step in range(count)
    ]
    if bad is not None:
        batches[bad]["x"][1] = 0
    return batches


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x, mask):
        return self.layer(x / x.norm(dim=1, keepdim=True)) * mask


def train(plugins, batches, state=None):
    model = Normalized()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"run_dir": "run", "sample_id": "id", "plugins": plugins}
    with opwatch.Monitor(config, model, optimizer) as monitor:
        if state is not None:
            monitor.load_state_dict(monitor.state_dict() | {"plugins": state})
        for batch in monitor.batches(batches):
            loss = model(batch["x"], mask=torch.ones(2)).square().mean()
            optimizer.zero_grad()
            (loss * batch.get("factor", 1)).backward()
            optimizer.step()


def test_the_events_of_a_run_that_skips_a_step(models):
    plugins = {
        "nan_check": {"action": "skip"},
        "fake_quant": {"rules": [{"select": "param:*"}], "every_steps": 1, "export": True},
        "dump": {"fields": {"out": "module:layer"}, "params": ["*"]},
        "tensor_stats": {"select": ["module:*", "loss"], "histogram": True, "fingerprint": True},
    }
    train(plugins, make_batches(3, bad=1))
    seen = check(models, "run")
    for name in ("step", "end", "nonfinite", "quant_stats", "quant_export", "dump_summary"):
        assert name in seen
    assert seen["tensor_stats"] >= models["tensor_stats"].model_fields.keys()


def test_the_events_of_a_run_that_raises(models):
    with pytest.raises(opwatch.NonFiniteError):
        train({"nan_check": {"mode": "replay"}, "tensor_stats": {}}, make_batches(2, bad=1))
    assert check(models, "run").keys() == {"start", "step", "tensor_stats", "nonfinite", "end"}


def test_the_warnings_of_a_careless_config(models):
    rules = [{"select": "input:."}, {"select": "input:.", "rate": 0.5}]
    plugins = {
        "nan_check": {"skip_ops": ["no_such_op"]},
        "fake_quant": {"rules": rules},
        "late": {"use": "fake_quant", "rules": [{"select": "param:*"}], "start_step": 1000},
        "dump": {"params": ["*"], "max_bytes": 1},
        "tensor_stats": {"select": ["batch:note", "param:*"], "format": "parquet"},
    }
    batches = make_batches(25)
    batches[-1]["factor"] = 1e6
    train(plugins, batches, state={"gone": {}})
    assert check(models, "run").keys() >= {
        "selector_unmatched",
        "state_unused",
        "quant_rule_unused",
        "quant_option_unused",
        "quant_mask_selected",
        "quant_not_started",
        "dump_stopped",
        "tensor_stats_files",
        "tensor_stats_unreadable",
        "early_warning",
    }


class Failing:
    def __init__(self, config, context):
        pass

    @opwatch.hookimpl
    def on_step_end(self):
        raise KeyError("loss")


def test_the_event_of_a_disabled_plugin(models):
    train({"mine": {"use": Failing, "on_error": "disable"}}, make_batches(2))
    assert "plugin_disabled" in check(models, "run")


def balance_uneven_batches(rank, world):
    batches = [batch | {"note": f"rank {rank}"} for batch in make_batches(2, size=2 + 3 * rank)]
    train({"balance": {}}, batches)


def test_the_events_of_two_ranks(models):
    run_ranks(2, balance_uneven_batches)
    seen = check(models, "run")
    assert seen.keys() >= {"balance", "balance_constant", "balance_weight_unread"}
