"""The driver for a trainer, which knows its batches and its steps and says so."""

from __future__ import annotations

from torch import nn

from opwatch import _torch
from opwatch.batches.batch import Batch
from opwatch.batches.stream import FetchedBatch, Stream
from opwatch.bus.calls import Arguments
from opwatch.drivers.driver import Driver
from opwatch.drivers.evaluation import holds_any
from opwatch.drivers.protocol import Core
from opwatch.steps.machine import LoopEvent, State
from opwatch.steps.step import StepRecord


class TrainerDriver(Driver):
    """Outside a training batch no call trains, not even one in training mode."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._training: FetchedBatch | None = None
        self._evaluation: FetchedBatch | None = None

    # The trainer's reports

    def training_began(self, batch: Batch, step: int) -> None:
        """`step` is the number of updates that the trainer has counted."""
        self.reached(step)
        self._evaluation = None
        record = self.machine.open_step
        if record is not None and record.batches and not record.batches[-1].had_backward:
            self.core.batch_left()
        self._training = self._hand_over(batch, training=True)

    def training_ended(self) -> None:
        self._training = None

    def evaluation_began(self, batch: Batch) -> None:
        self._evaluation = self._hand_over(batch, training=False)

    def evaluation_ended(self) -> None:
        self._evaluation = None

    def reached(self, step: int) -> None:
        """The trainer has counted `step` updates, so every earlier step is over."""
        record = self.machine.step
        if record is not None and record.index < step:
            self.core.end_step(LoopEvent.STEP_ENDED if record.updated else LoopEvent.STEP_DROPPED)
        if self.machine.index < step:
            self.core.go_to(step)

    def _hand_over(self, batch: Batch, training: bool) -> FetchedBatch:
        batch.training = training
        self.core.hand_over(batch)
        fetched = FetchedBatch(batch, None)
        self.core.batch_came(fetched, training)
        return fetched

    # PyTorch's calls

    def prepare_forward(self, module: nn.Module, arguments: Arguments) -> bool:
        if self._training is None or self._evaluation is not None:
            self.core.batch_came(self._evaluation, training=False)
            return False
        # The trained model itself, in eval() mode and without gradients, is making a preview.
        at_work = _torch.builds_graph() or module.training
        training = at_work or not holds_any(module, self.core.optimizers.parameters())
        self.core.batch_came(self._training if training else None, training)
        return training

    def prepare_learning(self, is_backward: bool) -> None:
        if self._training is not None and self.machine.state is not State.BACKWARD:
            self.core.batch_came(self._training, training=True)
            self._training.had_backward = True

    def batch_wanted(self, stream: Stream) -> None:
        pass

    def batch_fetched(self, stream: Stream, fetched: FetchedBatch | None, by_loop: bool) -> None:
        """Another callback is going through a loader with `monitor.batches()`."""
        if self._training is None:
            self._evaluation = fetched

    def can_repeat(self, step: StepRecord) -> bool:
        return False

    def step_over(self, step: StepRecord) -> None:
        pass

    def update_given_up(self) -> None:
        pass

    def finish(self) -> None:
        step = self.machine.step
        if step is not None and (step.updated or self.machine.state is State.ABANDONED):
            self.core.end_step()
