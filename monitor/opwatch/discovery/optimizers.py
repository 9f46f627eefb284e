"""The run's optimizers, and which of them a step waits for."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from opwatch.discovery.models import Models

PATIENCE = 64  # steps; an optimizer that has been idle for longer is not waited for


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrap_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


class Optimizers:
    """Holds them weakly. With none given, one counts once it is used or holds a watched weight."""

    def __init__(self, given: Sequence[Optimizer], models: Models) -> None:
        self.given = [unwrap_optimizer(optimizer) for optimizer in given]
        self.any_found = False  # even if it has been garbage-collected since
        self.waits_for_all = False  # a trainer ends the steps in which some stay idle
        self._models = models
        self._candidates: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        # Each with the number of steps that have ended since it last stepped.
        self._idle: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._checked = -1
        for optimizer in self.given:
            self._adopt(optimizer)

    def note(self, optimizer: Optimizer) -> None:
        if not self.given:
            self._candidates[optimizer] = None
            self._checked = -1

    def use(self, optimizer: Optimizer) -> bool:
        """`optimizer` is being used. Say whether it is one of the run's."""
        if optimizer not in self._idle:
            if self.given and not _covers(self.given, optimizer):
                return False
            self._adopt(optimizer)
        return True

    def found(self) -> list[Optimizer]:
        if self._candidates and self._checked != self._models.generation:
            watched = {id(p) for p in self._models.parameters().values()}
            for optimizer in list(self._candidates):
                if any(id(p) in watched for p in parameters_of(optimizer)):
                    self._adopt(optimizer)
            self._checked = self._models.generation
        return list(self._idle)

    def all(self) -> list[Optimizer]:
        """Those found; before any model is known, those that might be."""
        return self.found() or ([] if self._models.in_use else list(self._candidates))

    def parameters(self) -> list[Tensor]:
        return [p for optimizer in self.found() for p in parameters_of(optimizer)]

    def all_stepped(self, stepped: list[Optimizer]) -> bool:
        """One whose weights another has updated is its wrapper or its forerunner."""
        patience = math.inf if self.waits_for_all else PATIENCE
        return all(
            optimizer in stepped or self._idle[optimizer] >= patience or _covers(stepped, optimizer)
            for optimizer in self.found()
        )

    def step_ended(self, stepped: list[Optimizer]) -> None:
        if stepped:
            for optimizer, idle in list(self._idle.items()):
                self._idle[optimizer] = 0 if optimizer in stepped else idle + 1

    def _adopt(self, optimizer: Optimizer) -> None:
        self.any_found = True
        self._candidates.pop(optimizer, None)
        self._idle[optimizer] = PATIENCE - 1  # waited for once, until it has shown that it steps
        self.find_owners(optimizer)

    def find_owners(self, optimizer: Optimizer) -> None:
        self._models.adopt_owners(parameters_of(optimizer))


def _covers(optimizers: Iterable[Optimizer], other: Optimizer) -> bool:
    held = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
    return all(id(p) in held for p in parameters_of(other))
