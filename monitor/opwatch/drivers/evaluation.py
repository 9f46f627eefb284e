"""Guesses whether a model call is evaluation, before it is known whether a backward follows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opwatch.batches.stream import FetchedBatch, Stream


class EvaluationGuess:
    """Remembers what calls without gradients turned out to be for. It changes nothing else."""

    def __init__(self) -> None:
        # Whether the last batch to be trained on was fetched with gradients on; None before one.
        self._fetches_with_gradients: bool | None = None
        # For each model that has run without gradients: whether that has ever served training.
        self._teaches = WeakIdKeyDictionary()
        self._undecided = WeakIdKeyDictionary()  # those since the last backward -> their batch

    def is_evaluation(
        self,
        module: nn.Module,
        stream: Stream | None,
        trained: Sequence[Sequence[Tensor]],
        between_steps: bool,
    ) -> bool:
        """For a call without gradients. `trained` has the weights of each optimizer.

        That does not settle it: a teacher and a generator whose samples train a discriminator run
        without them too. `between_steps`: a loop that trains once on each batch has done so.
        """
        if stream is not None and leaves_batches_without_backward(stream):
            return True
        if holds_any(module, (p for weights in trained for p in weights)):
            return not (module.training and stream is not None and stream.trains)
        # No optimizer trains it, so it may be an EMA copy. In doubt, it is a teacher.
        usual, teaches = self._fetches_with_gradients, self._teaches.get(module)
        if stream is None or stream.trains:
            is_idle = between_steps and not _has_batch_to_train_on(stream)
            could_be = usual is not None and not (teaches or module.training) and is_idle
            return could_be and _is_copy(module, trained)
        first = next(iter(stream.waiting), stream.current)  # later batches show it themselves
        if first is None or first.with_gradients or usual is False:
            return teaches is False
        # The whole loop runs without gradients, and not only this call.
        return usual or _is_copy(module, trained)

    def called(self, module: nn.Module, fetched: FetchedBatch | None, evaluation: bool) -> None:
        if not torch.is_grad_enabled() and (fetched is not None or not evaluation):
            self._undecided[module] = fetched

    def trained_on(self, fetched: FetchedBatch) -> None:
        self._fetches_with_gradients = fetched.with_gradients

    def at_backward(self) -> None:
        """It shows what the calls without gradients since the last one were for."""
        if self._undecided:
            for module, fetched in self._undecided.items():
                taught = fetched is None or fetched.had_backward
                self._teaches[module] = taught or self._teaches.get(module, False)
            self._undecided.clear()


def holds_any(module: nn.Module, weights: Iterable[Tensor]) -> bool:
    wanted = set(map(id, weights))
    return any(id(p) in wanted for p in module.parameters())


def is_said_not_to_train(stream: Stream) -> bool:
    return stream.training is False and (bool(stream.waiting) or not stream.closed)


def leaves_batches_without_backward(stream: Stream) -> bool:
    if stream.trains:
        return False
    current = stream.current
    moved_on = current is not None and any(f.number > current.seen_up_to for f in stream.waiting)
    return stream.left_without_backward or moved_on


def _has_batch_to_train_on(stream: Stream | None) -> bool:
    if stream is None:
        return False
    return bool(stream.waiting) or (stream.current is not None and not stream.current.had_backward)


def _is_copy(module: nn.Module, trained: Sequence[Sequence[Tensor]]) -> bool:
    shapes = _shapes(module.parameters())
    return any(_shapes(weights) <= shapes for weights in trained)


def _shapes(parameters: Iterable[Tensor]) -> Counter[torch.Size]:
    return Counter(p.shape for p in parameters if not nn.parameter.is_lazy(p))
