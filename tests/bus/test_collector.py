import gc
import weakref

import pytest
import torch
from torch import nn

from helpers.checking import checked
from helpers.probes import learn, small_run


class Cycle:
    def __init__(self):
        self.me = self


@pytest.fixture(autouse=True)
def threshold():
    before = gc.get_threshold()
    gc.set_threshold(700, *before[1:])
    yield gc.get_threshold()
    gc.set_threshold(*before)


def test_no_collection_falls_inside_a_pass(threshold):
    class Deep(nn.Linear):
        def forward(self, x):
            before = gc.get_stats()
            for _ in range(500):
                x = super().forward(x).tanh()
            self.collected = gc.get_stats() != before
            return x

    model = Deep(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with checked(model, mode="every_op"):
        learn(model, optimizer, torch.ones(3, 4))
    assert not model.collected
    assert gc.get_threshold() == threshold


@pytest.mark.parametrize("training", [True, False])
def test_the_scripts_cycles_are_still_collected_between_passes(training):
    model, optimizer = small_run("cpu")
    with checked(model, mode="every_op"), torch.set_grad_enabled(training):
        for _ in range(3):
            garbage = [weakref.ref(Cycle()) for _ in range(3000)]
            learn(model, optimizer, torch.ones(3, 4)) if training else model(torch.ones(3, 4))
            assert not any(ref() for ref in garbage)


@pytest.mark.parametrize("chosen", [0, 100, 1_000_000])
def test_a_threshold_that_the_script_sets_is_kept(chosen):
    model, optimizer = small_run("cpu")
    with checked(model, mode="every_op"):
        gc.set_threshold(chosen)
        learn(model, optimizer, torch.ones(3, 4))
    assert gc.get_threshold()[0] == chosen
