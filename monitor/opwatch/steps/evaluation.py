"""Tells evaluation from training while it happens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opwatch import _torch
from opwatch.batches.stream import Handed, Stream
from opwatch.discovery.optimizers import parameters_of

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker


class Evaluation:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        # Whether the last batch to be trained on was fetched with gradients on; None before one.
        self._fetches_with_gradients: bool | None = None
        # For each model that has run without gradients: whether that has ever served training.
        self._teaches = WeakIdKeyDictionary()
        self._undecided = WeakIdKeyDictionary()  # those since the last backward -> their batch

    def includes(self, module: nn.Module) -> bool:
        """Whether a call of `module` is for a batch that will get no backward.

        Gradients being off does not settle it: a teacher, a generator whose samples train a
        discriminator and a reentrant checkpoint all run without them.
        """
        stream, optimizers = self._tracker.pairing.front(), self._tracker.optimizers
        if stream is not None and _is_said_not_to_train(stream):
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
            return self._is_validated(module, stream)
        trains = stream is not None and (stream.learned or stream.training)
        return not (module.training and trains)

    def paired(self, module: nn.Module, handed: Handed | None, evaluation: bool) -> None:
        """`module` is about to be called for `handed`."""
        if not torch.is_grad_enabled() and (handed is not None or not evaluation):
            self._undecided[module] = handed

    def learned_from(self, handed: Handed) -> None:
        self._fetches_with_gradients = handed.with_gradients

    def at_backward(self) -> None:
        """It shows what the calls without gradients since the last one were for."""
        if self._undecided:
            for module, handed in self._undecided.items():
                taught = handed is None or handed.learned
                self._teaches[module] = taught or self._teaches.get(module, False)
            self._undecided.clear()

    def _is_validated(self, module: nn.Module, stream: Stream | None) -> bool:
        """For a model that no optimizer trains, such as an EMA copy. In doubt, it is a teacher."""
        usual, teaches = self._fetches_with_gradients, self._teaches.get(module)
        if stream is None or stream.learned or stream.training:
            idle = usual is not None and not (teaches or module.training) and self._is_idle(stream)
            return idle and self._is_copy(module)
        first = next(iter(stream.waiting), stream.current)  # later batches show it themselves
        if first is None or first.with_gradients or usual is False:
            return teaches is False
        # The whole loop runs without gradients, and not only this call.
        return usual or self._is_copy(module)

    def _is_idle(self, stream: Stream | None) -> bool:
        """Whether a loop that trains once on each batch has none left to train on."""
        step, current = self._tracker.step, None if stream is None else stream.current
        if (stream is not None and stream.waiting) or (current is not None and not current.learned):
            return False
        return not self._tracker.replays.reuses_batches and (step is None or bool(step._stepped))

    def _is_copy(self, module: nn.Module) -> bool:
        shapes = _shapes(module.parameters())
        return any(_shapes(parameters_of(o)) <= shapes for o in self._tracker.optimizers.found())


def _shapes(parameters: Iterable[Tensor]) -> Counter[torch.Size]:
    return Counter(p.shape for p in parameters if not nn.parameter.is_lazy(p))


def _is_said_not_to_train(stream: Stream) -> bool:
    at_work = bool(stream.waiting) or not stream.closed
    return stream.resting or (stream.training is False and at_work)


def _leaves_batches_unlearned(stream: Stream) -> bool:
    if stream.learned or stream.training:
        return False
    current = stream.current
    moved_on = current is not None and any(h.number > current.seen_up_to for h in stream.waiting)
    return stream.evaluated or moved_on
