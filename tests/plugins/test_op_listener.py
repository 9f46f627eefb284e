"""Listening to an op puts a kernel into the dispatcher, which all threads share."""

import gc
import weakref

import torch

from opwatch import _torch
from opwatch.plugin import OpListener


def test_it_hears_between_start_and_stop():
    heard = []
    listener = OpListener(["exp"], lambda name, given, result: heard.append(result.tolist()))
    torch.ones(1).exp()
    listener.start()
    torch.zeros(2).exp()
    listener.stop()
    torch.ones(3).exp()
    assert heard == [[1, 1]]


def test_a_removed_kernel_is_not_freed_under_another_thread():
    """That thread would read freed memory, which no test can be sure to notice."""
    calls = []

    def heard(arguments, result):
        calls.append(result)

    undo, alive = _torch.listen_to_op("exp", heard), weakref.ref(heard)
    undo()
    del heard, undo
    gc.collect()
    torch.ones(1).exp()
    assert alive() is not None and calls == []
