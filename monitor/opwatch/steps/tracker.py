"""Turns what the loop does (fetch, call, backward, step) into steps, and tells the plugins."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.batches.batch import Batch, Layout
from opwatch.batches.feed import Feed
from opwatch.batches.pairing import MAX_WAITING, Pairing
from opwatch.batches.stream import Handed, Stream
from opwatch.bus.calls import Arguments, Calls
from opwatch.bus.dispatch import Bus, Listener
from opwatch.bus.models import Models, unwrap
from opwatch.errors import OpwatchError
from opwatch.events.writer import EventLog
from opwatch.gpu.budget import Budget
from opwatch.host import Host
from opwatch.steps.evaluation import is_evaluation
from opwatch.steps.optimizers import Optimizers
from opwatch.steps.passes import Pass, RootCall
from opwatch.steps.ranks import Ranks
from opwatch.steps.rerun import Rerunner
from opwatch.steps.rewind import Snapshot, rewind_random
from opwatch.steps.step import Step
from opwatch.steps.updates import Updates
from opwatch.structure import tensors_in
from opwatch.taps.taps import Taps

# If the random numbers themselves cause a fault, giving them back would repeat it for ever.
SKIPS_THAT_REWIND_RANDOM = 3


class Tracker:
    def __init__(
        self,
        models: Models,
        optimizers: Optimizers,
        layout: Layout,
        budget: Budget,
        events: EventLog,
        index: int,
        data_group: Any,
    ) -> None:
        self.models, self.optimizers, self.layout = models, optimizers, layout
        self.budget, self.events, self.data_group = budget, events, data_group
        self.log = events.logger(None)
        self.host = Host()
        self.calls = Calls(models, self)
        self.bus = Bus(self.calls)
        self.taps = Taps(self)
        self.feed = Feed(self)
        self.pairing = Pairing(self._warn_of_pairing)
        self.updates = Updates(self)
        self.ranks = Ranks(models, data_group)
        self.snapshot = Snapshot(models, self.host, budget)
        self.rerunner = Rerunner(self)
        self.listeners: list[Listener] = []

        self.attached = False
        self.rewinds = False  # some plugin may skip or rerun a step
        self.records = False  # some plugin wants the step's batches and random state
        self.index = index  # of the step in progress, or else of the next one
        self.step: Step | None = None
        self.handed: Handed | None = None
        self.current_pass = Pass(None)
        self.training = True
        self.is_rerun = self.ran_compiled = False

        self._listening: list[Listener] = []
        self._replay: tuple[Stream, Callable[[], None] | None] | None = None
        self._calls_hidden = False  # the last batch was learned from with no model call seen
        self._had_backward = False
        self._reuses_batches = False  # the loop takes several steps on one batch
        self._known_models = self._skips_in_a_row = self.steps_ended = 0
        self._ended_at = 0.0
        self._warned: set[str] = set()

    @property
    def batch(self) -> Batch | None:
        if self.is_rerun:
            return self.current_pass.batch
        return None if self.handed is None else self.handed.batch

    def warn_once(self, event: str, message: str, **fields: Any) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.log.warning(event, message=message, **fields)

    def attach(self) -> None:
        self.attached, self.calls.thread = True, threading.get_ident()

    def detach(self) -> None:
        self.attached = False
        self.calls.thread = 0  # code compiled meanwhile keeps our `__call__`, which now passes all
        self.events.muted.clear()
        self.updates.close()
        self.taps.close()
        self.bus.configure((), module_values=False)

    # Steps

    def go_to(self, index: int) -> None:
        self.index = index
        self.snapshot.taken = False
        if self.step is not None:
            self.step.index = index
        self.plan()

    def catch_up(self, index: int) -> None:
        """A trainer has counted `index` updates, so every earlier step is over."""
        if self.step is not None and self.step.index < index:
            self.step._abandoned |= not self.step._stepped
            self.end()
        if self.index < index:
            self.go_to(index)

    def plan(self) -> None:
        """Switch the bus for the coming step, whose first ops come before it visibly begins."""
        if not self.attached:
            return
        self._listening = self._wanting_ops()
        self.taps.plan(self.index)
        self.bus.configure([*self._listening, *self.taps.listeners], self.taps.need_modules)

    def begin(self) -> Step:
        """The step in progress, begun now if there is none."""
        if self.step is not None and self.step._abandoned:
            self.end()
        if self.step is None:
            self.step = Step(self, self.index, replaying=self._replay is not None)
            with self.bus.paused():
                if self.rewinds and not self.snapshot.taken:
                    self._take_snapshot()
                self.host.hook.on_step_begin(step=self.step)
        return self.step

    def end(self) -> None:
        step = self.step
        if step is None:
            return
        if step._rewinding:
            self._rewind(step)
            return
        undo = step._undo and self.snapshot.taken
        self.events.muted.clear()
        try:
            with self.bus.paused():
                if undo:
                    self._undo(step)
                self._skips_in_a_row = self._skips_in_a_row + 1 if undo else 0
                self.taps.after_update()
                self._log(step)
                self.host.hook.on_step_end(step=step)
                if undo:
                    self.snapshot.restore_plugins()
        finally:
            self.feed.learn_from(step._handed)
            self.optimizers.step_ended(step._stepped)
            self.bus.locator.next_step()
            self.snapshot.taken = False
            self.step = self._replay = None
            self.current_pass = Pass(self.current_pass.size)
            self.index += 1
            self.steps_ended += 1
            self._ended_at = time.perf_counter()
            self.plan()

    def finish(self) -> None:
        """The monitor is leaving without an error."""
        self._give_up_replay()
        for stream in self.pairing.streams:
            self._use_unused(stream, keep=0)
        step = self.step
        if step is not None and (step._stepped or step._abandoned or not self.optimizers.any_found):
            self.end()
        self.taps.report_unused()

    def check(self, flag: Tensor | bool, decide: Callable[[bool], None]) -> None:
        flag = self.ranks.any(flag)
        update = self.updates.current
        if not (isinstance(flag, Tensor) and update and update.try_gate(flag, decide)):
            decide(bool(flag))

    def _undo(self, step: Step) -> None:
        self.snapshot.restore_buffers()
        if self._skips_in_a_row < SKIPS_THAT_REWIND_RANDOM:
            rewind_random([call for each in step.passes for call in each.calls])

    def _log(self, step: Step) -> None:
        losses = [value for each in step.passes if (value := each.loss_value()) is not None]
        duration = time.perf_counter() - step._began
        loss = sum(losses) if losses else None
        self.log.info("step", duration_s=duration, loss=loss, skipped=step.skipped)

    def _take_snapshot(self) -> None:
        self.snapshot.take()
        self._known_models = self.models.generation

    def _wanting_ops(self) -> list[Listener]:
        return [each for each in self.listeners if each.when is None or each.when(self.index)]

    # Rewinding

    def can_replay(self, step: Step) -> bool:
        streams = {handed.stream for handed in step._handed}
        return (
            len(streams) == 1
            and not any(stream.closed or stream.waiting or stream.uncertain for stream in streams)
            and all(handed.can_repeat for handed in step._handed)
            and all(each.batch is not None for each in step.passes)
            and step._regular
            and not self._reuses_batches
            and not (len(step._handed) > 1 and _accelerate_is_at_end())
            and self.snapshot.taken
            and not (step.replaying or step._applied or step._updates_in_backward)
        )

    def _rewind(self, step: Step) -> None:
        stream = step._handed[0].stream
        with self.bus.paused():
            self.snapshot.restore_buffers()
            self.snapshot.restore_plugins()
        stream.again.extend(step._handed)
        self._replay = stream, step._otherwise
        self.events.muted.update(self.host.plugins)
        self.step = None
        self.current_pass = Pass(self.current_pass.size)
        self.plan()

    def _give_up_replay(self) -> None:
        """The loop went on, or left, without finishing the step that it was to run again."""
        if self.step is not None and self.step._rewinding:
            self.end()
        if self._replay is not None and not (self.step and self.step._stepped):
            (stream, otherwise), self._replay = self._replay, None
            stream.again.clear()
            self.events.muted.clear()
            if otherwise is not None:
                with self.bus.paused():
                    otherwise()

    @contextmanager
    def rerunning(self) -> Iterator[None]:
        newcomers = [each for each in self._wanting_ops() if each not in self._listening]
        locator = self.bus.locator
        updating, locator.updating, self.is_rerun = locator.updating, False, True
        try:
            with self.taps.rerunning(), self.bus.lent(newcomers, module_values=True):
                yield
        finally:
            locator.updating, self.is_rerun = updating, False

    # Batches

    def batch_wanted(self, stream: Stream) -> None:
        self.updates.forget_failed()
        step = self.step
        if step is None or stream.training is False:
            return
        ours = bool(step._handed) and step._handed[-1].stream is stream
        if ours and (step._rewinding or not (self.optimizers.found() or stream.waiting)):
            self.end()

    def batch_handed(self, stream: Stream) -> None:
        """`stream` has handed a batch over, or has run out."""
        if stream.exhausted:
            if not stream.waiting and stream.learned and self.step and self.step._stepped:
                self.end()
        elif self._calls_hidden or not (self.models.in_use or self.models.all()):
            self.use(self.pairing.take_unused(stream), evaluation=stream.training is False)
        else:
            self._use_unused(stream, keep=MAX_WAITING if stream.used else MAX_WAITING // 8)
            if self.rewinds and self.step is None and not self.steps_ended:
                with self.bus.paused():  # the first forward may run unseen, inside compiled code
                    self._take_snapshot()

    def _use_unused(self, stream: Stream, keep: int) -> None:
        """Batches that no model is called for still become current, in their order."""
        while len(stream.waiting) > keep:
            if stream.used:
                stream.waiting.popleft()
            else:
                evaluation = stream.training is False or bool(self.optimizers.found())
                self.use(self.pairing.take_unused(stream), evaluation)

    def use(self, handed: Handed | None, evaluation: bool) -> None:
        """Make `handed` the current batch."""
        is_new = handed is not None and not handed.announced
        self.training = not evaluation
        if not evaluation:
            if is_new:
                self._leave_batch()
            if self._replay and self.step is None and not (is_new and self._is_repeat(handed)):
                self._give_up_replay()
        self.handed = handed
        step = None if evaluation else self.begin()
        if handed is None:
            return
        if step is not None and (is_new or not step._handed):
            if not step._handed and handed.asked_at > self._ended_at:
                step._began = handed.asked_at
            step._regular &= is_new
            step._handed.append(handed)
        if is_new:
            handed.announced = True
            with self.bus.paused():
                self.host.hook.on_batch(batch=handed.batch)
                self.taps.on_batch(handed.batch)

    def _is_repeat(self, handed: Handed | None) -> bool:
        return handed is not None and self._replay is not None and handed.stream is self._replay[0]

    def _leave_batch(self) -> None:
        """The next training batch is coming: close what the last one left open."""
        step = self.step
        if step is None:
            return
        self._notice_cleared_gradients(step)
        if step._stepped or not self.optimizers.found():
            self.end()
        elif step.passes and all(each.dropped for each in step.passes):
            step._abandoned = True
        elif step._handed and not step._handed[-1].learned:
            # It was an evaluation with gradients on, or the loop gave up on it.
            step._regular &= not step._handed.pop().stream.learned
            self.current_pass.release_graph()
            step._without_backward.append(self.current_pass)
            self.current_pass = Pass(self.current_pass.size)

    def _warn_of_pairing(self) -> None:
        self.warn_once(
            "uncertain_batch",
            "cannot tell which batch the model works on: the loop passes over batches or draws on "
            "several loaders. Sample ids are withheld while that lasts",
        )

    # Model calls

    def before_root(self, module: nn.Module, arguments: Arguments) -> RootCall | Pass | None:
        if self.is_rerun:
            return None
        self.updates.forget_failed()
        self._calls_hidden = False
        with self.bus.paused():
            self._inspect_callers()
            evaluation = is_evaluation(module, self.pairing.front(), self.optimizers)
            handed = self.pairing.for_call(id(module), arguments, evaluation)
        learned = self.step is not None and bool(self.step.passes)
        if learned and handed is None and not (evaluation or self.optimizers.found()):
            self.end()  # with neither batches nor an optimizer, each pass is a step
        self.use(handed, evaluation)
        with self.bus.paused():
            if evaluation:
                self.taps.evaluation_call()
                interrupted, self.current_pass = self.current_pass, Pass(None)
                self._join_pass(arguments)
                return interrupted
            if self.snapshot.taken and self._known_models != self.models.generation:
                self.snapshot.extend()
                self._known_models = self.models.generation
            self._join_pass(arguments)
            return self.current_pass.record(module, arguments) if self.records else None

    def after_root(self, token: RootCall | Pass | None, output: Any) -> None:
        if token is None:
            return
        with self.bus.paused():
            if isinstance(token, RootCall):
                token.returned(output)
                if self._is_inference():
                    self._show_evaluation(output)
                return
            try:
                self._show_evaluation(output)
            finally:
                self.current_pass = token

    def record_whole(self, call: RootCall, loss: Any) -> None:
        """`call` held the model calls of this pass and computed its loss, so a rerun repeats it."""
        call.returned(loss)
        self._join_pass(call.arguments or ((), {}))
        self.current_pass.release_graph()
        self.current_pass.calls, self.current_pass.call_count = [call], 1

    def _show_evaluation(self, output: Any) -> None:
        if self.host.functions("on_evaluation"):
            self.host.hook.on_evaluation(outputs=[t for _, t in tensors_in(output)])

    def _is_inference(self) -> bool:
        """In a run that has never trained, each batch is a step, but its output is all there is."""
        recording = torch.is_grad_enabled() or _torch.in_custom_function()
        return not (recording or self.optimizers.any_found or self._had_backward)

    def _join_pass(self, arguments: Arguments) -> None:
        current = self.current_pass
        if not current.call_count or current.batch is not self.batch:
            current.batch = self.batch
            current.size = _size(current.batch, arguments)
        current.call_count += 1

    def _inspect_callers(self) -> None:
        frame: Any = sys._getframe(1)
        self.ran_compiled |= self.models.compiled
        while frame is not None and self.steps_ended < 3:
            self.ran_compiled |= _torch.is_compile_wrapper(frame)
            if frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining"):
                raise OpwatchError("opwatch does not support torch.distributed.pipelining")
            frame = frame.f_back
        if self.ran_compiled and self.calls.detailed:
            self.warn_once(
                "compiled_runs_eagerly",
                "compiled code runs eagerly in the steps where a plugin needs its ops or modules",
            )

    # Backward

    def before_backward(
        self, roots: Sequence[Tensor], scale: Tensor | None, factor: Tensor | None
    ) -> None:
        self.updates.forget_failed()
        if not self.current_pass.call_count:
            self._use_without_call()
        self.training = self._had_backward = True
        step, current = self.begin(), self.current_pass
        if scale is not None:
            step.loss_scale = scale
        self._notice_cleared_gradients(step)
        if not step.passes and self.handed is not None and self.handed.learned:
            self._reuses_batches = True
        step.passes.append(current)
        step._zeroed.clear()
        self.mark_learned()
        with self.bus.paused():
            current.take_loss(roots, factor)
            self.taps.on_loss(current)

    def _use_without_call(self) -> None:
        """A backward or an update with no model call of its own."""
        handed = self.handed
        unseen = not (self.step and (self.step.passes or self.step._stepped))
        if handed is None or handed.evaluation or (handed.learned and unseen):
            with self.bus.paused():
                handed = self.pairing.for_call(None, None, evaluation=False)
        if handed is not None and not handed.callers:
            self._calls_hidden = True
            self.ran_compiled |= self.models.in_use and not self.calls.detailed
        self.use(handed, evaluation=False)
        self.current_pass.batch = self.batch
        self.current_pass.size = _size(self.batch, None) or self.current_pass.size

    def before_update(self) -> Step:
        if self.step is None:
            self._use_without_call()
        self.training = True
        self.mark_learned()
        self.events.muted.clear()
        return self.begin()

    def mark_learned(self) -> None:
        for handed in self.step._handed[-1:] if self.step else ():
            self.pairing.learned_from(handed)

    def after_backward(self) -> None:
        self.current_pass = Pass(self.current_pass.size)
        if self.step is not None and self.step._updates_in_backward:
            self.end()
        elif self.step is not None and not self.optimizers.found():
            self.updates.without_optimizer(self.step)
        elif self.step is not None:
            self.step._with_gradient = self._parameter_with_gradient()

    def _parameter_with_gradient(self) -> Tensor | None:
        groups = (group for each in self.optimizers.found() for group in each.param_groups)
        return next((p for group in groups for p in group["params"] if p.grad is not None), None)

    def _notice_cleared_gradients(self, step: Step) -> None:
        """Some loops set each `grad` to None instead of calling `zero_grad()`."""
        cleared = step._with_gradient is not None and step._with_gradient.grad is None
        if cleared and not step._stepped and self._parameter_with_gradient() is None:
            for each in step.passes:
                each.dropped = True

    def gradients_zeroed(self, owner: Optimizer | nn.Module) -> None:
        if isinstance(owner, Optimizer):
            whole = self.optimizers.use(owner) and len(self.optimizers.found()) == 1
        else:
            whole = [unwrap(model) for model in self.models.all()] == [unwrap(owner)]
        step = self.step
        if step is None or step._stepped or _torch.current_node() is not None:
            return
        step._zeroed.add(id(owner))
        found = self.optimizers.found()
        if whole or (found and step._zeroed.issuperset(map(id, found))):
            for each in step.passes:
                each.dropped = True


def _accelerate_is_at_end() -> bool:
    """Once its loader has run out, Accelerate updates after every batch that it is handed."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.GradientState().end_of_dataloader)


def _size(batch: Batch | None, arguments: Arguments | None) -> int | None:
    if batch is not None and batch.size is not None:
        return batch.size
    sized = (t for _, t in tensors_in(arguments) if not t.is_nested and t.dim())
    return next((tensor.shape[0] for tensor in sized), None)
