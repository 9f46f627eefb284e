"""What a driver reports to. Every call is made inside a suspension."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from opwatch.batches.batch import Batch, Layout
from opwatch.batches.labels import Labels
from opwatch.batches.stream import FetchedBatch
from opwatch.bus.calls import Arguments
from opwatch.bus.dispatch import Bus
from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import Optimizers
from opwatch.recovery.controls import UpdateControl
from opwatch.steps.machine import LoopEvent
from opwatch.steps.passes import Loss
from opwatch.steps.step import StepMachine
from opwatch.steps.tape import Tape


class Core(Protocol):
    """The runtime, as a driver sees it. A driver reads the machine, and sends it nothing itself."""

    machine: StepMachine
    models: Models
    optimizers: Optimizers
    layout: Layout
    labels: Labels
    bus: Bus
    tape: Tape

    @property
    def is_watching(self) -> bool:
        """Whether what this thread does now is the loop's own doing."""

    @property
    def rewinds(self) -> bool:
        """Whether some plugin may skip a step or run it again."""

    @property
    def measures_gradients(self) -> bool:
        """Whether some plugin looks at the gradients before each update."""

    def warn_once(self, event: str, message: str) -> None: ...

    # Batches

    def wrap_batches(
        self, batches: Iterator[Batch], training: bool | None
    ) -> list[Iterator[Batch]]: ...

    def hand_over(self, batch: Batch) -> None:
        """The loop is about to get `batch`. This alone may be called on any thread."""

    def expect_hidden_forward(self) -> None:
        """The first forward may run unseen, inside compiled code."""

    def batch_came(self, fetched: FetchedBatch | None, training: bool) -> None:
        """The coming work is on `fetched`, which may be the current batch already."""

    def batch_left(self) -> None:
        """The step's last batch will get no backward, and is no part of it."""

    # Passes

    def forward_began(self, module: nn.Module, arguments: Arguments, training: bool) -> Any:
        """Returns what `forward_ended` or `forward_failed` needs."""

    def forward_ended(self, token: Any, output: Any, is_result: bool) -> None:
        """`is_result`: no backward will follow, so the output is shown as an evaluation's."""

    def forward_failed(self, token: Any, error: BaseException) -> None: ...

    def backward_began(self, loss: Loss) -> None: ...

    def backward_ended(self) -> None: ...

    def backward_failed(self) -> None: ...

    def zero_grad_called(self, owner: Optimizer | nn.Module) -> None: ...

    def gradients_cleared(self) -> None: ...

    # Updates

    def update_began(self, control: UpdateControl) -> bool:
        """The gradients are final. Returns whether to run the update."""

    def update_queued(self) -> bool:
        """It has been run. Returns whether a flag held it back, and it must be run once more."""

    def update_ended(self) -> None:
        """It has been applied, or was not to be run."""

    def update_deferred(self) -> None:
        """Its closure is about to be called again, or the loop's own code is to make it."""

    def update_failed(self) -> None: ...

    # Steps

    def end_step(self, how: LoopEvent = LoopEvent.STEP_ENDED) -> None:
        """Does nothing between steps."""

    def go_to(self, index: int) -> None:
        """Give the step in progress, or else the next one, this number."""
