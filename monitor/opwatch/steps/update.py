"""One call of `optimizer.step()`, and the ways to keep it from changing anything."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.discovery.optimizers import parameters_of
from opwatch.gpu.reading import Reading


class Update:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.depth = 1  # a wrapper's or a subclass's step calls another
        self.in_closure = False
        self.withheld = False
        self.gateable = True
        self.gate: tuple[Reading, Callable[[bool], None]] | None = None
        self._gradients: dict[int, tuple[Tensor, Tensor]] = {}
        self._saved: tuple[list[Tensor], dict[Tensor, Any]] | None = None

    def save(self) -> None:
        """L-BFGS moves the weights between the calls of its closure, so it needs copies."""
        if isinstance(self.optimizer, torch.optim.LBFGS):
            weights = [p.detach().clone() for p in parameters_of(self.optimizer)]
            self._saved = weights, {p: copy.deepcopy(s) for p, s in self.optimizer.state.items()}

    def withhold(self) -> None:
        """Optimizers leave a parameter and its state alone when it has no gradient."""
        self.withheld = True
        for parameter in parameters_of(self.optimizer):
            if parameter.grad is not None:
                self._gradients[id(parameter)] = parameter, parameter.grad
                parameter.grad = None

    @torch.no_grad()
    def give_back(self) -> None:
        """The loop may still read the gradients, or zero them without replacing them."""
        for parameter, gradient in self._gradients.values():
            parameter.grad = gradient.zero_()
        self.undo()

    @torch.no_grad()
    def undo(self) -> None:
        if self._saved is not None:
            weights, state = self._saved
            _torch.copy_all(parameters_of(self.optimizer), weights)
            self.optimizer.state.clear()
            self.optimizer.state.update(state)

    def try_gate(self, flag: Tensor, decide: Callable[[bool], None]) -> bool:
        """Let `flag` hold the update back on the GPU, where the optimizer allows."""
        if not (self.gateable and flag.is_cuda and _torch.can_gate(self.optimizer, flag.device)):
            return False
        self.optimizer.found_inf = flag  # type: ignore[attr-defined]
        self.gate = Reading(flag), decide
        return True

    def open_gate(self) -> tuple[Reading, Callable[[bool], None]] | None:
        gate, self.gate = self.gate, None
        if gate is not None:
            del self.optimizer.found_inf  # type: ignore[attr-defined]
        return gate
