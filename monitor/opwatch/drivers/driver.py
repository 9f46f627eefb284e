"""What every driver does with PyTorch's own calls, which leave nothing to guess."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.batches.stream import FetchedBatch, Stream
from opwatch.bus.calls import RUNS_EAGERLY, Arguments
from opwatch.discovery.models import unwrap
from opwatch.discovery.optimizers import parameters_of
from opwatch.drivers.protocol import Core
from opwatch.recovery.controls import ManualUpdate, OptimizerUpdate, UpdateControl
from opwatch.steps.machine import LoopEvent, State
from opwatch.steps.passes import Loss
from opwatch.steps.step import StepRecord

_FIRST_STEPS = 3  # in which the loop is looked at more closely


class Driver(ABC):
    """A step ends after its last optimizer. A subclass says where else, and on which batch."""

    #: The number of batches in a step, if a trainer has said it and applies their weights.
    accumulation: int | None = None

    def __init__(self, core: Core) -> None:
        self.core, self.machine = core, core.machine
        self.had_backward = False
        self._with_gradient: Tensor | None = None  # some parameter, as of the last backward
        self._zeroed: set[int] = set()  # the ids of the optimizers zeroed since then

    # What a subclass decides

    @abstractmethod
    def prepare_forward(self, module: nn.Module, arguments: Arguments) -> bool:
        """Report the call's batch, and say whether the call is training."""

    @abstractmethod
    def prepare_learning(self, is_backward: bool) -> None:
        """Report the batch of the backward, or else of the update, that is about to begin."""

    @abstractmethod
    def batch_wanted(self, stream: Stream) -> None:
        """The loop asks `monitor.batches()` for a batch."""

    @abstractmethod
    def batch_fetched(self, stream: Stream, fetched: FetchedBatch | None, by_loop: bool) -> None:
        """None if `stream` has run out. Unless `by_loop`, no event may be reported now."""

    @abstractmethod
    def can_repeat(self, step: StepRecord) -> bool:
        """Whether the loop would run the step again if it were handed its batches."""

    @abstractmethod
    def step_over(self, step: StepRecord) -> None: ...

    @abstractmethod
    def update_given_up(self) -> None:
        """The loop has shown that the gradients in hand may never be applied."""

    @abstractmethod
    def finish(self) -> None:
        """The monitor is leaving without an error."""

    # Passes

    def forward_began(self, module: nn.Module, arguments: Arguments) -> Any:
        self._inspect_callers()
        training = self.prepare_forward(module, arguments)
        return self.core.forward_began(module, arguments, training)

    def forward_ended(self, token: Any, output: Any) -> None:
        """In a run that has never trained, each batch is a step, but its output is all there is."""
        trains = _torch.builds_graph() or self.core.optimizers.count or self.had_backward
        self.core.forward_ended(token, output, is_result=not trains)

    def backward_began(self, loss: Loss) -> None:
        self.had_backward = True
        if not self.machine.current.call_count and self.machine.steps_ended < _FIRST_STEPS:
            self.core.optimizers.adopt_trainers_of(loss.roots)
        self.prepare_learning(is_backward=True)
        self.notice_cleared_gradients()
        self._zeroed.clear()
        self.core.backward_began(loss)

    def backward_ended(self) -> None:
        core, step = self.core, self.machine.step
        if step is None or self.machine.state is not State.BACKWARD:
            return  # a hook has caught a plugin's error
        core.backward_ended()
        if step.updates_in_backward:
            if not core.optimizers.outstanding(step.updated):
                core.end_step()
        elif core.optimizers.found():
            self._with_gradient = self._parameter_with_gradient()
        else:  # the loop may change the weights at once, so this is the last chance to ask
            core.update_began(ManualUpdate(core.models))
            core.update_deferred()

    # Cleared gradients

    def gradients_zeroed(self, owner: Optimizer | nn.Module) -> None:
        optimizers = self.core.optimizers
        if any(engine.hides_gradients for engine in self.core.models.engines):
            return
        if isinstance(owner, Optimizer):
            whole = optimizers.use(owner) and len(optimizers.found()) == 1
        else:
            whole = [unwrap(model) for model in self.core.models.all()] == [unwrap(owner)]
        if self._holds_unused_gradients():
            self._zeroed.add(id(owner))
            found = optimizers.found()
            if whole or (found and self._zeroed.issuperset(map(id, found))):
                self.core.gradients_cleared()

    def notice_cleared_gradients(self) -> None:
        """Some loops set each `grad` to None instead of calling `zero_grad()`."""
        gone = self._with_gradient is not None and self._with_gradient.grad is None
        if gone and self._holds_unused_gradients() and self._parameter_with_gradient() is None:
            self.core.gradients_cleared()

    def _holds_unused_gradients(self) -> bool:
        step = self.machine.step
        between = self.machine.state in (State.FORWARD, State.READY)
        return between and step is not None and bool(step.passes) and not step.updated

    def _parameter_with_gradient(self) -> Tensor | None:
        groups = (group for each in self.core.optimizers.found() for group in each.param_groups)
        return next((p for group in groups for p in group["params"] if p.grad is not None), None)

    # Updates

    def optimizer_called(self, optimizer: Optimizer, has_closure: bool) -> bool:
        """Whether this call of `step()` is an update of the run."""
        if not self.core.optimizers.use(optimizer):
            return False
        if not has_closure and self._only_makes_state(optimizer):
            return False
        step = self.machine.open_step
        if step is not None and optimizer in step.updated and not self.machine.busy:
            self.core.end_step(LoopEvent.STEP_SPLIT)
        return True

    def report_update(self, control: OptimizerUpdate) -> None:
        """For one that is not ours to run: GradScaler has refused it, or a CUDA graph made it."""
        if self.optimizer_called(control.optimizer, has_closure=control.captured):
            self.update_began(control)
            self.update_ended()

    def has_gradients_in_hand(self) -> bool:
        """Whether the current batch has had its backward, as before SAM's `step(closure)`."""
        step = self.machine.step
        return self.machine.state is State.READY and step is not None and not step.updated

    def update_began(self, control: UpdateControl) -> bool:
        self.prepare_learning(is_backward=False)
        return self.core.update_began(control)

    def update_ended(self) -> None:
        self.core.update_ended()
        self._with_gradient = None
        step = self.machine.step
        assert step is not None
        if self.machine.state is State.BACKWARD:
            return
        optimizers, is_first = self.core.optimizers, not self.machine.steps_ended
        more_may_come = optimizers.outstanding(step.updated) or (
            is_first and optimizers.may_gain_one()
        )
        if not more_may_come:
            self.core.end_step()

    def _only_makes_state(self, optimizer: Optimizer) -> bool:
        """Checkpointing creates an optimizer's state with a step of no length and no gradient."""
        step = self.machine.open_step
        if (step and step.passes) or any(g.get("lr", 1) != 0 for g in optimizer.param_groups):
            return False
        gradients = (p.grad for p in parameters_of(optimizer) if p.grad is not None)
        stored = (_torch.stored_values(gradient) for gradient in gradients)
        return not any(each is not None and bool(each.any()) for each in stored)

    def _inspect_callers(self) -> None:
        models = self.core.models
        frame: Any = sys._getframe(1)
        models.ran_compiled |= models.compiled
        while frame is not None and self.machine.steps_ended < _FIRST_STEPS:
            models.ran_compiled |= _torch.is_compile_wrapper(frame)
            if frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining"):
                models.refuse("torch.distributed.pipelining")
            frame = frame.f_back
        if models.ran_compiled and self.core.bus.calls.eager:
            self.core.warn_once("compiled_runs_eagerly", RUNS_EAGERLY)
