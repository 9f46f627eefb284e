"""Which tensors a selector reaches among several models, and when it is said to reach none."""

import gc

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import opwatch
from helpers.probes import learn, monitor_with, numbered_batches, plugin_that, small_run
from helpers.support import read_events


def two_models():
    models = [nn.Sequential(nn.BatchNorm1d(2)) for _ in range(2)]
    return models, torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.1)


def step(models, optimizer):
    learn(lambda x: models[1](models[0](x)), optimizer, torch.randn(3, 2))


@pytest.mark.parametrize(
    ("ask", "kind", "name"),
    [
        ("watch", "param", "0.weight"),
        ("watch", "param_grad", "0.weight"),
        ("watch", "buffer", "0.running_mean"),
        ("transform", "param", "0.weight"),
    ],
)
@pytest.mark.parametrize(("glob", "marks"), [("*{}", ["", "'"]), ("{}", ["", "'"]), ("{}'", ["'"])])
def test_a_path_selects_the_tensor_of_each_model(ask, kind, name, glob, marks):
    seen = []

    def request(context):
        selector = f"{kind}:{glob.format(name)}"
        getattr(context, ask)(selector, lambda each: seen.append(each.name) or each.value)

    models, optimizer = two_models()
    with monitor_with({"probe": plugin_that(request)}, models, optimizer):
        step(models, optimizer)
    assert seen == [f"{kind}:{name}{mark}" for mark in marks]


def test_a_tie_in_the_later_model_selects_nothing_of_the_earlier():
    (models, optimizer), seen = two_models(), []
    models[1].append(nn.BatchNorm1d(2))[1].weight = models[1][0].weight
    probe = plugin_that(lambda context: context.watch("param:1.weight", seen.append))
    with monitor_with({"probe": probe}, models, optimizer):
        step(models, optimizer)
    assert [each.name for each in seen] == ["param:0.weight'"]


def test_dump_and_export_reach_both_models():
    models, optimizer = two_models()
    plugins = {"dump": {"params": ["*weight"]}, "fake_quant": {"rules": [{"select": "param:*t"}]}}
    with opwatch.Monitor({"plugins": plugins}, models, optimizer) as monitor:
        exported = load_file(monitor.plugin("fake_quant").export())  # before any call
        step(models, optimizer)
    assert {"param:0.weight/levels", "param:0.weight'/levels"} <= exported.keys()
    dumped = opwatch.load_run(monitor.run_dir).sql("select name from params order by name")
    assert dumped.fetchall() == [("0.weight",), ("0.weight'",)]


def watching(*selectors, when=None):
    gc.collect()
    probe = plugin_that(lambda c: [c.watch(each, lambda _: None, when) for each in selectors])
    return monitor_with({"probe": probe})


def unmatched(monitor):
    return [(e["selector"], e["step"]) for e in read_events(monitor.run_dir, "selector_unmatched")]


def test_selectors_are_judged_once_a_model_has_run():
    monitor = watching("module:head", "param_grad:*", "loss", "op:aten.tanh", "batch:x", "grad:no")
    with monitor:
        assert len(list(monitor.batches([torch.ones(2)] * 3))) == 3
        model, optimizer = small_run()
        for batch in monitor.batches(numbered_batches(2)):
            learn(model, optimizer, batch["x"])
    assert unmatched(monitor) == [("grad:no", 3)]


def test_a_run_of_data_alone_is_told_at_its_end():
    with watching("batch:x", "batch:y", "param:*") as monitor:
        list(monitor.batches(numbered_batches(2)))
    assert unmatched(monitor) == [("batch:y", 2), ("param:*", 2)]


def test_a_script_that_only_prints_its_help_gets_no_warning():
    with pytest.raises(SystemExit), watching("module:*", "loss") as monitor:
        raise SystemExit(0)
    assert unmatched(monitor) == []


def test_a_model_that_is_gone_by_the_end_proves_no_selector_wrong():
    with watching("module:head", when=lambda step: step == 5) as monitor:
        learn(*small_run(), torch.ones(3, 4))
        gc.collect()
    assert unmatched(monitor) == []
