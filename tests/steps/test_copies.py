"""Models that no optimizer trains: a copy that is validated, and a teacher."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

from helpers.probes import Story, learn, monitor_with, numbered_batches, small_run


def told(optimizer=None):
    monitor = monitor_with({"story": Story}, None, optimizer, config={"sample_id": "id"})
    return monitor, monitor.plugin("story")


def train(monitor, model, optimizer, teacher=None):
    for batch in monitor.batches(numbered_batches(1)):
        if teacher is not None:
            with torch.no_grad():
                teacher(batch["x"])
        learn(model, optimizer, batch["x"])


def epoch(step):
    return f"begin {step}, batch 0, update, end {step}"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [AveragedModel, copy.deepcopy])
@pytest.mark.parametrize("teaches", [False, True], ids=["copy", "mean_teacher"])
def test_every_validation_batch_of_a_copy_is_evaluation(mode, make, teaches):
    model, optimizer = small_run()
    other, (monitor, story) = make(model).eval(), told(optimizer)
    with monitor:
        for at in range(3):
            if at:
                train(monitor, model, optimizer, other if teaches else None)
            with mode():
                for batch in monitor.batches(numbered_batches(2, 7)):
                    other(batch["x"])
    validation = "eval 70, eval 80"
    assert story.text == ", ".join([validation, epoch(0), validation, epoch(1), validation])


def test_with_no_grad_inside_the_loop_a_copy_is_known_from_its_first_validation_on():
    model, optimizer = small_run()
    ema, (monitor, story) = AveragedModel(model).eval(), told()
    with monitor:
        for _ in range(2):
            train(monitor, model, optimizer)
            for batch in monitor.batches(numbered_batches(2, 7)):
                with torch.no_grad():
                    ema(batch["x"])
    assert story.steps == [[0], [0]]
    assert story.text.endswith("end 1, eval 70, eval 80")


def test_a_copy_that_is_validated_on_no_batch_joins_no_step():
    model, optimizer = small_run()
    ema, (monitor, story) = AveragedModel(model).eval(), told()
    with monitor:
        for batch in monitor.batches(numbered_batches(2)):
            learn(model, optimizer, batch["x"])
            with torch.no_grad():
                ema(torch.ones(3, 4))
            assert not story.context.training
    assert story.steps == [[0], [10]]


def test_update_bn_is_evaluation():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer, (monitor, story) = torch.optim.SGD(model.parameters(), lr=0.1), told()
    with monitor:
        train(monitor, model, optimizer)
        pairs = [(batch["x"], batch["id"]) for batch in numbered_batches(2)]
        update_bn(monitor.batches(pairs), AveragedModel(model))
    assert story.text == f"{epoch(0)}, eval ?, eval ?"


def test_a_teacher_that_joins_in_a_later_epoch_is_training():
    (model, optimizer), (monitor, story) = small_run(), told()
    with monitor:
        train(monitor, model, optimizer)
        teacher = copy.deepcopy(model).eval()
        for _ in range(2):
            train(monitor, model, optimizer, teacher)
    assert story.text == ", ".join(map(epoch, range(3)))


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_teacher_in_a_generator_without_gradients(is_copy):
    model, optimizer = small_run()
    monitor, story = told(optimizer)
    teacher = (copy.deepcopy(model) if is_copy else nn.Linear(4, 1)).eval()

    @torch.no_grad()
    def taught():
        for batch in monitor.batches(numbered_batches(1)):
            yield batch["x"], teacher(batch["x"])

    with monitor:
        for _ in range(2):
            for x, _ in taught():
                learn(model, optimizer, x)
    # Before any training, a copy's call looks just like a validation.
    assert story.text == "eval 0, " * is_copy + f"{epoch(0)}, {epoch(1)}"
