"""`sample_id` and `sample_content` that some batches, or all, do not have."""

import pytest
import torch

import opwatch
from helpers.probes import learn, numbered_batches, small_run
from helpers.support import read_events


def watched(**settings):
    model, optimizer = small_run()
    config = {"plugins": {"nan_check": {"mode": "replay", "action": "skip"}}, **settings}
    return opwatch.Monitor(config, model, optimizer), model, optimizer


def bad_batch(**fields):
    x = torch.ones(3, 4)
    x[1] = torch.nan
    return {"x": x, **fields}


def outcome(monitor):
    """The samples of each finding, and each warning of a key."""
    findings = read_events(monitor.run_dir, "nonfinite")
    warnings = read_events(monitor.run_dir, "selector_unmatched")
    return [e["samples"] for e in findings], [e["message"].partition(". ")[0] for e in warnings]


@pytest.mark.parametrize("training", [None, True])
@pytest.mark.parametrize("setting", ["sample_id", "sample_content"])
def test_a_misspelt_key_stops_the_first_training_batch(setting, training):
    monitor, model, optimizer = watched(**{setting: "idx"})
    error = f"{setting} is 'idx', which is not in the batch; its keys are 'id', 'x'"
    with pytest.raises(opwatch.ConfigError, match=error), monitor:
        for batch in monitor.batches(numbered_batches(2), training):
            learn(model, optimizer, batch["x"])
    assert model.head.weight.grad is None


def test_a_misspelt_key_stops_a_watched_loader_beside_an_earlier_one():
    monitor, model, optimizer = watched(sample_id="idx")
    loader = torch.utils.data.DataLoader(numbered_batches(2), batch_size=None)
    with pytest.raises(opwatch.ConfigError, match="sample_id is 'idx'"), monitor:
        monitor.watch_loaders()
        next(iter(loader))
        for batch in loader:
            learn(model, optimizer, batch["x"])


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({}, "is not in the batch; its keys are 'x'"),
        ({"id": "train"}, "has 1 entry for 3 samples"),
    ],
)
def test_a_later_batch_without_ids_keeps_its_finding(fields, why):
    monitor, model, optimizer = watched(sample_id="id")
    data = [*numbered_batches(1), bad_batch(**fields), {"x": torch.ones(3, 4)}]
    with monitor:
        for batch in monitor.batches(data):
            learn(model, optimizer, batch["x"])
    assert outcome(monitor) == ([[1]], [f"sample_id is 'id', which {why}"])


def test_contents_of_another_length_leave_the_ids():
    monitor, model, optimizer = watched(sample_id="id", sample_content="text")
    with monitor:
        for batch in monitor.batches([bad_batch(id=[7, 8, 9], text=["a"])]):
            learn(model, optimizer, batch["x"])
    assert outcome(monitor) == (
        [[8]],
        ["sample_content is 'text', which has 1 entry for 3 samples"],
    )


@pytest.mark.parametrize("training", [None, False])
@pytest.mark.parametrize("gradients", [False, True])
def test_evaluation_needs_no_ids(training, gradients):
    monitor, model, optimizer = watched(sample_id="id")
    with monitor:
        with torch.set_grad_enabled(gradients):
            for batch in monitor.batches([{"x": torch.ones(3, 4)}, bad_batch()], training):
                model.eval()(batch["x"])
        for batch in monitor.batches([bad_batch(id=[7, 8, 9])]):
            learn(model.train(), optimizer, batch["x"])
    findings, warnings = outcome(monitor)
    assert (findings[-1], warnings) == ([8], [])


def test_ids_that_the_loop_pops_are_kept():
    monitor, model, optimizer = watched(sample_id="id")
    with monitor:
        for batch in monitor.batches([*numbered_batches(1), bad_batch(id=[7, 8, 9])]):
            batch.pop("id")
            learn(model, optimizer, **batch)
    assert outcome(monitor) == ([[8]], [])


def test_batches_without_fields_get_a_warning():
    monitor, model, optimizer = watched(sample_id="id")
    with monitor:
        for _ in monitor.batches(range(2)):
            learn(model, optimizer, torch.ones(3, 4))
    assert outcome(monitor)[1] == [
        "sample_id is 'id', which is not in the batch; a batch of type int has no fields"
    ]


def test_one_loader_of_two_may_lack_the_ids():
    monitor, model, optimizer = watched(sample_id="id")
    with monitor:
        loaders = [
            monitor.batches(data)
            for data in ([{"x": torch.ones(3, 4)}], [bad_batch(id=[7, 8, 9])] * 2)
        ]
        for loader in loaders:
            for batch in loader:
                learn(model, optimizer, batch["x"])
    findings, warnings = outcome(monitor)
    assert (findings[0], len(warnings)) == ([8], 1)


def test_a_run_that_never_trains_gets_a_warning():
    with opwatch.Monitor({"sample_id": "idx"}) as monitor:
        assert len(list(monitor.batches(numbered_batches(2)))) == 2
    assert len(outcome(monitor)[1]) == 1
