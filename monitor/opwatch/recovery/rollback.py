"""Takes a step back: its buffers, its plugins' state and its random numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.discovery.models import Models
from opwatch.gpu.budget import Budget
from opwatch.recovery.communication import HookSnapshot
from opwatch.recovery.snapshot import BufferSnapshot
from opwatch.recovery.written import FrozenWatch
from opwatch.steps.recording import RootCall
from opwatch.tensors.rng import RandomState

# If the random numbers themselves cause a fault, giving them back would repeat it for ever.
SKIPS_THAT_REWIND_RANDOM = 3
#: In these, models and optimizers are still being found, and frozen weights are watched.
EARLY_STEPS = 2


class PluginStates(Protocol):
    def state_to_roll_back(self) -> dict[str, Any]: ...

    def load_state(self, states: Mapping[str, Any]) -> None: ...


class Savepoint:
    """What a forward and a backward change besides gradients, as it was at `take`."""

    def __init__(self, models: Models, budget: Budget) -> None:
        self.buffers, self.hooks = BufferSnapshot(models, budget), HookSnapshot(())
        self._models = models

    def take(self) -> None:
        self.buffers.take()
        self.hooks = HookSnapshot(self._models.ddps)

    def restore(self) -> None:
        self.buffers.restore()
        self.hooks.restore()


class Rollback:
    """Restores nothing unless it is `taken`."""

    def __init__(
        self, models: Models, budget: Budget, plugins: PluginStates, warn: Callable[..., None]
    ) -> None:
        self.taken = False
        self.start = Savepoint(models, budget)
        # Work after an update may turn out to be the next step's, which then began here.
        self._after_update, self._has_after_update = Savepoint(models, budget), False
        self._models, self._plugins, self._warn = models, plugins, warn
        self._frozen: FrozenWatch | None = None
        self._watched_generation = -1
        self._plugin_states: dict[str, Any] = {}

    def take(self, split: bool = False) -> None:
        """At a step's start. One that was `split` off the last began after that one's update."""
        if split and self._has_after_update:
            self.start, self._after_update = self._after_update, self.start
        else:
            self.start.take()
        self._plugin_states = self._plugins.state_to_roll_back()
        self.taken, self._has_after_update = True, False

    def mark_update(self) -> None:
        """More work is about to follow an update."""
        if self.taken:
            self._after_update.take()
            self._has_after_update = True

    def before_forward(self, is_early: bool) -> None:
        """The model may not have been known until now. Early on, its frozen weights are watched."""
        if self.taken:
            self.start.buffers.extend()
            is_new = self._watched_generation != self._models.generation
            self._watched_generation = self._models.generation
            self._frozen = FrozenWatch(self._models) if is_early or is_new else None

    def after_forward(self) -> None:
        frozen, self._frozen = self._frozen, None
        for slot, copy in () if frozen is None else frozen.newly_written():
            if copy is not None:
                self.start.buffers.add(slot, copy)

    def forget(self) -> None:
        self.taken = False

    def device_restorer(self, device: torch.device) -> Callable[[Tensor], None] | None:
        """What takes the step back if a flag on `device` is set. None if that needs the host."""
        if not self.taken or self._plugin_states or not self.start.hooks.is_empty:
            return None
        return self.start.buffers.restorer(device)

    def restore_buffers(self) -> None:
        if self.taken:
            self.start.buffers.restore()

    def restore_after_update(self) -> None:
        if self.taken and self._has_after_update:
            self._after_update.buffers.restore()

    def restore_model(self) -> None:
        if not self.taken:
            return
        self.start.restore()
        for name in self.start.hooks.out_of_reach:
            self._warn(
                "state_not_restored",
                f"a step was taken back, but not what DDP's communication hook {name} keeps, if "
                "it keeps anything. Hold that in a copyable object, passed as the hook's `state`",
            )

    def restore_plugins(self) -> None:
        if self.taken:
            with _torch.outside_inference():  # an evaluation can be what shows a step to be over
                self._plugins.load_state(self._plugin_states)

    def restore_random(self, calls: Sequence[RootCall], skips_before: int) -> None:
        """Give back the random numbers that `calls` drew, unless the loop drew its own in between.

        Those may have picked the next batch, and must not be drawn twice.
        """
        calls = [call for call in calls if not call.is_nested]
        if not (self.taken and calls) or skips_before >= SKIPS_THAT_REWIND_RANDOM:
            return
        own = [generator for generator, _ in calls[-1].random_before.own]
        starts = [*(call.random_before for call in calls[1:]), RandomState.now(own)]
        ends = [call.random_after for call in calls]
        if all(end and end.same_as(start) for end, start in zip(ends, starts, strict=True)):
            calls[0].random_before.restore()
