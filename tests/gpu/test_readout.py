"""Readouts, their queue, and schedules."""

from types import SimpleNamespace

import pytest
import torch

from opwatch.plugin import Readout, ReadoutQueue, Schedule

READY, LATE = (SimpleNamespace(ready=lambda answer=answer: answer) for answer in (True, False))


def test_a_readout_holds_the_values_of_its_moment(device):
    x = torch.arange(6.0, device=device).view(2, 3).T
    readout = Readout.of(x)
    x.zero_()
    assert readout.nbytes == 24
    assert readout.wait().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert readout.ready()


def test_no_item_passes_one_that_is_not_ready():
    queue = ReadoutQueue()
    for item, readouts in enumerate([(), (READY,), (READY, LATE), (READY,)]):
        queue.put(item, *readouts)
    assert list(queue.take()) == [0, 1]
    assert list(queue.take(wait=True)) == [2, 3]
    assert not queue


def test_the_limit_bounds_the_queue():
    queue = ReadoutQueue(limit=2)
    for item in range(5):
        queue.put(item, LATE)
    assert (list(queue.take()), len(queue)) == ([0, 1, 2], 2)


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        (Schedule(), list(range(10))),
        (Schedule(2, 8, 3), [2, 5]),
        (Schedule(7, every_steps=2), [7, 9]),
        (Schedule(every_steps=None), []),
    ],
)
def test_the_steps_of_a_schedule(schedule, steps):
    assert list(filter(schedule, range(10))) == steps


@pytest.mark.parametrize("options", [{"start_step": 3, "end_step": 3}, {"every_steps": 0}])
def test_a_schedule_that_makes_no_sense_is_refused(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        Schedule(**options)
