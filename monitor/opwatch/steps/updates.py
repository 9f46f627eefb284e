"""What happens around each `optimizer.step()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.discovery.optimizers import unwrap_optimizer
from opwatch.gpu.reading import Reading
from opwatch.steps.step import Step
from opwatch.steps.update import Update

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Updates:
    def __init__(self, tracker: Tracker) -> None:
        self.current: Update | None = None
        self.count = 0
        self._tracker = tracker

    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        tracker = self._tracker
        if self.current is not None:
            self.current.depth += 1
            return None
        if tracker.is_rerun or not tracker.optimizers.use(optimizer):
            return None
        if tracker.step is not None and optimizer in tracker.step._stepped:
            tracker.end()
        self.count += 1
        update = self.current = Update(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._gradients_ready(update)
            return None
        if tracker.rewinds:
            with tracker.bus.paused():
                update.save()
        tracker.bus.locator.updating = True
        watched = self._watch_closure(update, closure)
        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    def after_step(self, optimizer: Optimizer, args: Any = None, kwargs: Any = None) -> None:
        tracker, update = self._tracker, self.current
        if update is None:
            return
        if update.depth > 1:
            update.depth -= 1
            return
        step = tracker.begin()
        try:
            if (gate := update.open_gate()) is not None:
                self._decide_late(step, update, *gate)
        except BaseException:
            self._fail(step)
            raise
        if update.withheld:
            with tracker.bus.paused():
                update.give_back()
        self._leave()
        step.optimizer = None
        step._applied |= not update.withheld
        step._stepped.append(optimizer)
        if not step._updates_in_backward and tracker.optimizers.all_stepped(step._stepped):
            tracker.end()

    def refused_by_scaler(self, optimizer: Optimizer) -> None:
        """GradScaler found an overflow and never called `optimizer.step()`."""
        tracker, optimizer = self._tracker, unwrap_optimizer(optimizer)
        if self.current is None and tracker.optimizers.use(optimizer):
            if tracker.step is not None and optimizer in tracker.step._stepped:
                tracker.end()
            update = self.current = Update(optimizer)
            self._gradients_ready(update, refused=True)
            step = tracker.begin()
            applied = step._applied
            self.after_step(optimizer)
            step._applied = applied

    def without_optimizer(self, step: Step) -> None:
        """The loop may update the weights by hand as soon as backward returns."""
        self._tracker.events.muted.clear()
        self._ask_plugins(step)
        if step._undo or step._rewinding:
            with self._tracker.bus.paused(), torch.no_grad():
                for parameter in self._tracker.models.parameters().values():
                    if parameter.grad is not None:
                        parameter.grad.zero_()

    def forget_failed(self) -> None:
        """The loop has moved on, so an update that is still open ended in an exception."""
        if self.current is not None and not self.current.in_closure:
            self._leave()

    def close(self) -> None:
        self._leave()

    def _watch_closure(self, update: Update, closure: Callable[[], Any]) -> Callable[[], Any]:
        locator = self._tracker.bus.locator
        gradients_ready = _torch.never_compiled(self._gradients_ready)

        def watched() -> Any:
            update.in_closure, locator.updating = True, False
            try:
                loss = closure()
            finally:
                update.in_closure = False
            gradients_ready(update)
            return loss

        return _torch.not_compiled_itself(watched)

    def _gradients_ready(self, update: Update, refused: bool = False) -> None:
        tracker, optimizer = self._tracker, update.optimizer
        step = tracker.backwards.before_update()
        step.optimizer = optimizer
        step._updates_in_backward |= _torch.current_node() is not None
        update.gateable = not (refused or step._updates_in_backward)
        with tracker.bus.paused():
            found_inf = getattr(optimizer, "found_inf", None)
            if refused:
                step._overflows.append(lambda: True)
            elif isinstance(found_inf, Tensor):  # GradScaler leaves it to a fused optimizer
                reading = Reading(found_inf)
                step._overflows.append(lambda: reading.wait() != 0)
            elif step._overflows:
                step._overflows.append(lambda: False)
        self._ask_plugins(step)
        if step._undo or step._rewinding:
            update.withhold()
        tracker.bus.locator.updating = True

    def _ask_plugins(self, step: Step) -> None:
        if step._undo or step._rewinding:
            return
        try:
            with self._tracker.bus.paused():
                self._tracker.taps.before_update(step.optimizer)
                self._tracker.host.hook.before_update(step=step)
        except BaseException:
            self._fail(step)
            raise

    def _decide_late(
        self, step: Step, update: Update, reading: Reading, decide: Callable[[bool], None]
    ) -> None:
        with self._tracker.bus.paused():
            held = reading.wait() != 0
            decide(held)
        if held and (step._undo or step._rewinding):
            update.withhold()
        elif held:
            _torch.step_without_hooks(update.optimizer)

    def _fail(self, step: Step) -> None:
        """If the loop catches the error and goes on, this step counts as skipped."""
        step._abandoned = True
        if self.current is not None:
            with self._tracker.bus.paused():
                self.current.undo()
        self._leave()

    def _leave(self) -> None:
        if self.current is not None:
            self.current.open_gate()
        self.current = None
        self._tracker.bus.locator.updating = False
