"""For each way of updating weights: where the gradients are, and how to withhold the update."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import parameters_of
from opwatch.engines.deepspeed import Zero
from opwatch.gpu.readout import Readout
from opwatch.tensors.rng import RandomState


class UpdateControl:
    """One update. An engine's driver makes it, and does not run an update that is withheld."""

    optimizer: Optimizer | None = None
    #: It has been made already, inside a CUDA graph.
    captured = False
    #: The norm of all ranks' gradients, unclipped and unscaled, if the engine measures that.
    whole_norm: Tensor | None = None

    def parameters(self) -> list[Tensor]:
        raise NotImplementedError

    @property
    def gradient_scale(self) -> Tensor | None:
        """The loss scale, if the gradients still include it."""
        return None

    def overflowed(self) -> bool:
        """Whether the engine's own loss scaler refuses the update. May wait for the GPU."""
        return False

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.parameters()[:1]), torch.device("cpu"))

    @property
    def needs_host(self) -> bool:
        """Whether withholding it takes more than a gate and zeroed gradients."""
        return True

    def gate(self, flag: Tensor) -> bool:
        """Have the update change nothing while `flag` is set on its GPU. False if it cannot."""
        return False

    def open_gate(self) -> None:
        pass

    @torch.no_grad()
    def withhold(self) -> None:
        """The loop may go on to use the gradients, or add the next ones to them."""
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.zero_()

    def undo(self) -> None:
        """Take back what the engine did before the decision."""


class ManualUpdate(UpdateControl):
    """The loop has no optimizer, and may change the weights as soon as backward returns."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def parameters(self) -> list[Tensor]:
        return list(self._models.parameters().values())


class OptimizerUpdate(UpdateControl):
    """One call of `optimizer.step()`, or one that GradScaler has `refused` to make."""

    optimizer: Optimizer

    def __init__(self, optimizer: Optimizer, refused: bool = False, captured: bool = False) -> None:
        self.optimizer, self._refused, self.captured = optimizer, refused, captured
        self._weights = parameters_of(optimizer)
        self._undos: list[Callable[[], None]] = []
        self._gated = False
        found_inf = getattr(optimizer, "found_inf", None)  # GradScaler leaves it to a fused one
        self._found_inf = Readout.of(found_inf) if isinstance(found_inf, Tensor) else None

    def parameters(self) -> list[Tensor]:
        return self._weights

    @property
    def gradient_scale(self) -> Tensor | None:
        return getattr(self.optimizer, "grad_scale", None)

    def overflowed(self) -> bool:
        return self._refused or (self._found_inf is not None and bool(self._found_inf.wait()))

    @property
    def needs_host(self) -> bool:
        return bool(self._undos)

    def gate(self, flag: Tensor) -> bool:
        if not (self._refused or self.captured) and _torch.can_gate(self.optimizer, flag.device):
            self.optimizer.found_inf, self._gated = flag, True  # type: ignore[attr-defined]
        return self._gated

    def open_gate(self) -> None:
        if self._gated:
            del self.optimizer.found_inf  # type: ignore[attr-defined]
            self._gated = False

    def on_undo(self, undo: Callable[[], None]) -> None:
        self._undos.append(undo)

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()

    def save_for_closure(self) -> None:
        """L-BFGS moves the weights between the calls of its closure, so it needs copies."""
        optimizer = self.optimizer
        if not isinstance(optimizer, torch.optim.LBFGS):
            return
        weights = [p.detach().clone() for p in self.parameters()]
        state = {p: copy.deepcopy(each) for p, each in optimizer.state.items()}

        @torch.no_grad()
        def undo() -> None:
            _torch.copy_all(parameters_of(optimizer), weights)
            optimizer.state.clear()
            optimizer.state.update(state)

        self.on_undo(undo)


class ZeroUpdate(UpdateControl):
    """One update of DeepSpeed's. Making it takes all ranks.

    It asks at once what the engine would find out in its update, since a plugin may ask on one rank
    alone. The engine is given the answers until `undo` closes, so this adds no collective.
    """

    optimizer: Optimizer

    def __init__(self, engine: Zero, undo: ExitStack) -> None:
        self.optimizer, self._scale = engine.basic_optimizer, engine.loss_scale()
        self._overflows = self._scale is not None and engine.finds_overflow(undo)
        if self._overflows:
            self.whole_norm = torch.tensor(torch.inf, device="cpu")
        elif (norm := engine.whole_norm(undo)) is not None:
            self.whole_norm = norm if self._scale is None else norm / self._scale.to(norm.device)

    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    @property
    def gradient_scale(self) -> Tensor | None:
        return self._scale

    def overflowed(self) -> bool:
        return self._overflows

    def ran(self, was_applied: bool) -> None:
        """The engine also refuses most updates whose norm is not finite."""
        self._overflows = not was_applied

    def withhold(self) -> None:
        """The engine has dropped the gradients itself."""


def save_wrapper(wrapper: Optimizer) -> Callable[[], None]:
    """What undoes the counting and the random draws that precede a wrapper's inner step."""
    tables: list[dict[str, Any]] = [vars(wrapper), *getattr(wrapper, "param_groups", ())]
    counters = [{name: each for name, each in t.items() if type(each) is int} for t in tables]
    random = RandomState.now()

    def undo() -> None:
        for table, saved in zip(tables, counters, strict=True):
            table.update(saved)
        random.restore()

    return undo
