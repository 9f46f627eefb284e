"""Tells evaluation from training while it happens."""

from __future__ import annotations

import torch
from torch import nn

from opwatch import _torch
from opwatch.batches.stream import Stream
from opwatch.steps.optimizers import Optimizers


def is_evaluation(module: nn.Module, stream: Stream | None, optimizers: Optimizers) -> bool:
    """Whether a call of `module` is for a batch that will get no backward.

    Gradients being off does not settle it: a teacher, a generator whose samples train a
    discriminator and a reentrant checkpoint all run without them.
    """
    if stream is not None and stream.training is False and (stream.waiting or not stream.closed):
        return True
    if stream is not None and stream.resting:
        return True
    if not optimizers.found():
        return False
    left_unlearned = stream is not None and _leaves_batches_unlearned(stream)
    if torch.is_grad_enabled() or _torch.in_custom_function():
        return left_unlearned and not module.training
    if left_unlearned:
        return True
    trained = {id(p) for p in optimizers.parameters()}
    if not any(id(p) in trained for p in module.parameters()):
        return False
    return not module.training or not (stream is not None and (stream.learned or stream.training))


def _leaves_batches_unlearned(stream: Stream) -> bool:
    if stream.learned or stream.training:
        return False
    current = stream.current
    moved_on = current is not None and any(h.number > current.seen_up_to for h in stream.waiting)
    return stream.evaluated or moved_on
