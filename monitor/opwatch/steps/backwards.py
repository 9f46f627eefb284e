"""Follows the gradients, from `backward()` to the update or to `zero_grad()`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.discovery.models import unwrap
from opwatch.steps.passes import Pass, batch_size
from opwatch.steps.step import Step

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker


class Backwards:
    def __init__(self, tracker: Tracker) -> None:
        self.seen = False  # the run has had a backward
        self._tracker = tracker

    def before_backward(
        self, roots: Sequence[Tensor], scale: Tensor | None, factor: Tensor | None
    ) -> None:
        tracker = self._tracker
        tracker.updates.forget_failed()
        if not tracker.current_pass.call_count:
            self._use_without_call()
        tracker.training = self.seen = True
        step, current = tracker.begin(), tracker.current_pass
        if scale is not None:
            step.loss_scale = scale
        self.notice_cleared_gradients(step)
        if not step.passes and tracker.handed is not None and tracker.handed.learned:
            tracker.replays.reuses_batches = True
        step.passes.append(current)
        step._zeroed.clear()
        self._mark_learned()
        tracker.evaluation.at_backward()
        with tracker.bus.paused():
            current._take_loss(roots, factor)
            tracker.taps.on_loss(current)

    def _use_without_call(self) -> None:
        """A backward or an update with no model call of its own."""
        tracker = self._tracker
        handed = tracker.handed
        unseen = not (tracker.step and (tracker.step.passes or tracker.step._stepped))
        if handed is None or handed.evaluation or (handed.learned and unseen):
            with tracker.bus.paused():
                handed = tracker.pairing.for_call(None, None, evaluation=False)
        if handed is not None and not handed.callers:
            tracker.intake.calls_hidden = True
            tracker.ran_compiled |= tracker.models.in_use and not tracker.calls.detailed
        tracker.intake.use(handed, evaluation=False)
        tracker.current_pass.batch = tracker.batch
        tracker.current_pass.size = batch_size(tracker.batch, None) or tracker.current_pass.size

    def before_update(self) -> Step:
        tracker = self._tracker
        if tracker.step is None:
            self._use_without_call()
        tracker.training = True
        self._mark_learned()
        tracker.events.muted.clear()
        return tracker.begin()

    def _mark_learned(self) -> None:
        tracker = self._tracker
        for handed in tracker.step._handed[-1:] if tracker.step else ():
            if not handed.learned:
                tracker.evaluation.learned_from(handed)
                tracker.labels.check(handed, trains=True)
            tracker.pairing.learned_from(handed)

    def after_backward(self) -> None:
        tracker = self._tracker
        tracker.current_pass = Pass(tracker.current_pass.size)
        if tracker.step is not None and tracker.step._updates_in_backward:
            tracker.end()
        elif tracker.step is not None and not tracker.optimizers.found():
            tracker.updates.without_optimizer(tracker.step)
        elif tracker.step is not None:
            tracker.step._with_gradient = self._parameter_with_gradient()

    def _parameter_with_gradient(self) -> Tensor | None:
        groups = (group for each in self._tracker.optimizers.found() for group in each.param_groups)
        return next((p for group in groups for p in group["params"] if p.grad is not None), None)

    def notice_cleared_gradients(self, step: Step) -> None:
        """Some loops set each `grad` to None instead of calling `zero_grad()`."""
        cleared = step._with_gradient is not None and step._with_gradient.grad is None
        if cleared and not step._stepped and self._parameter_with_gradient() is None:
            for each in step.passes:
                each.dropped = True

    def gradients_zeroed(self, owner: Optimizer | nn.Module) -> None:
        tracker = self._tracker
        if isinstance(owner, Optimizer):
            whole = tracker.optimizers.use(owner) and len(tracker.optimizers.found()) == 1
        else:
            whole = [unwrap(model) for model in tracker.models.all()] == [unwrap(owner)]
        step = tracker.step
        if step is None or step._stepped or _torch.current_node() is not None:
            return
        step._zeroed.add(id(owner))
        found = tracker.optimizers.found()
        if whole or (found and step._zeroed.issuperset(map(id, found))):
            for each in step.passes:
                each.dropped = True
