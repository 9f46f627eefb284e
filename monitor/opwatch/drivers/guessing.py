"""The driver for a script that says nothing, so that batches and steps have to be guessed."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from opwatch import _torch
from opwatch.batches.stream import FetchedBatch, Stream
from opwatch.bus.calls import Arguments
from opwatch.discovery.optimizers import parameters_of
from opwatch.drivers import evaluation
from opwatch.drivers.driver import Driver
from opwatch.drivers.dropping import DropGuess
from opwatch.drivers.evaluation import EvaluationGuess, holds_any
from opwatch.drivers.pairing import MAX_WAITING, Pairing
from opwatch.drivers.protocol import Core
from opwatch.steps.machine import Decision, LoopEvent, State
from opwatch.steps.step import StepRecord
from opwatch.tensors.tree import tensors_in


class GuessingDriver(Driver):
    """A fetched batch waits in its stream until work begins on it, and is then `_fetched`.

    Usually a model call shows that. Where no call is seen, a backward or the fetch itself does.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._pairing = Pairing(self._warn_of_pairing)
        self._evaluation, self._drops = EvaluationGuess(), DropGuess()
        self._fetched: FetchedBatch | None = None  # the current one
        self._calls_hidden = False  # the last batch had a backward with no model call seen
        self._reuses_batches = False  # the loop takes several steps on one batch
        self._irregular_step: int | None = None  # it has not had each of its batches just once
        self._built_graph = False  # some call has, since the last update
        self._sometimes_idle: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updated_by_hand = WeakIdKeyDictionary()  # the weights of a run without an optimizer

    # Fetching

    def batch_wanted(self, stream: Stream) -> None:
        step = self.machine.step
        if step is None or stream.training is False:
            return
        if step.batches and step.batches[-1].stream is stream:
            is_done = self._ends_with_its_batch(step) and not stream.waiting
            if is_done or step.decision is Decision.REPLAY:
                self.core.end_step()

    def batch_fetched(self, stream: Stream, fetched: FetchedBatch | None, by_loop: bool) -> None:
        core, step = self.core, self.machine.step
        if fetched is not None:
            self._pairing.add(fetched, stream)
        if not by_loop:
            return
        if fetched is None:
            if not stream.waiting and stream.had_backward and step and step.updated:
                core.end_step()
        elif self._calls_hidden or not (core.models.in_use or core.models.all()):
            self._use(self._pairing.take_unused(stream), training=stream.training is not False)
        else:
            self._use_unused(stream, keep=MAX_WAITING if stream.used else MAX_WAITING // 8)
            core.expect_hidden_forward()

    def _use_unused(self, stream: Stream, keep: int) -> None:
        """Batches that no model is called for still become current, in their order."""
        while len(stream.waiting) > keep:
            if stream.used:
                stream.waiting.popleft()
            else:
                training = stream.training is not False and not self._trains()
                self._use(self._pairing.take_unused(stream), training)

    # Which batch, and what for

    def prepare_forward(self, module: nn.Module, arguments: Arguments) -> bool:
        self._calls_hidden = False
        is_evaluation = self._is_evaluation(module)
        fetched = self._pairing.for_call(id(module), arguments, is_evaluation)
        self._evaluation.called(module, fetched, is_evaluation)
        step = self.machine.open_step
        if step is not None and not is_evaluation:
            if fetched is None and step.passes and not self.core.optimizers.found():
                self.core.end_step()  # with neither batches nor an optimizer, each pass is a step
            elif self._begins_iteration(step, module, arguments):
                self.core.end_step(LoopEvent.STEP_SPLIT)
        self._use(fetched, training=not is_evaluation)
        self._built_graph |= not is_evaluation and _torch.builds_graph()
        return not is_evaluation

    def prepare_learning(self, is_backward: bool) -> None:
        machine = self.machine
        if not (machine.current.call_count if is_backward else machine.step):
            self._use_without_call()
        step, fetched = machine.open_step, self._fetched
        if is_backward and not (step and step.passes) and fetched and fetched.had_backward:
            self._reuses_batches = True
        for last in step.batches[-1:] if step else ():
            if not last.had_backward:
                self._evaluation.trained_on(last)
                self.core.labels.check(last, trains=True)
            self._pairing.had_backward(last)
        if is_backward:
            self._drops.given_up = False
            self._evaluation.at_backward()

    def _use_without_call(self) -> None:
        core, step, fetched = self.core, self.machine.step, self._fetched
        is_first_work = not (step and (step.passes or step.updated))
        if fetched is None or fetched.evaluation or (fetched.had_backward and is_first_work):
            fetched = self._pairing.for_call(None, None, evaluation=False)
        if fetched is not None and not fetched.callers:
            self._calls_hidden = True
            core.models.ran_compiled |= core.models.in_use and not core.bus.calls.eager
        self._use(fetched, training=True)

    def _use(self, fetched: FetchedBatch | None, training: bool) -> None:
        is_new = fetched is not None and fetched.is_new(training)
        if training and is_new:
            self._leave_batch()
        step = self.machine.open_step
        joins_late = training and fetched is not None and not (is_new or (step and step.batches))
        self._fetched = fetched
        self.core.batch_came(fetched, training)
        if joins_late:
            self._irregular_step = self.machine.index

    def _is_evaluation(self, module: nn.Module) -> bool:
        stream = self._pairing.front()
        if stream is not None and evaluation.is_said_not_to_train(stream):
            return True
        if not self._trains():
            return False
        if _torch.builds_graph():
            only_evaluates = stream is not None and evaluation.leaves_batches_without_backward(
                stream
            )
            return only_evaluates and not module.training
        step = self.machine.step
        between_steps = not self._reuses_batches and (step is None or self._is_done(step))
        return self._evaluation.is_evaluation(module, stream, self._trained(), between_steps)

    def _trains(self) -> bool:
        """Whether the run is known to train, so that a batch without a backward is evaluation."""
        return self.had_backward or bool(self.core.optimizers.found())

    def _trained(self) -> Sequence[Sequence[Tensor]]:
        found = self.core.optimizers.found()
        return [parameters_of(each) for each in found] or [list(self._updated_by_hand)]

    def backward_ended(self) -> None:
        super().backward_ended()
        if not self.core.optimizers.found():
            for parameter in self.core.models.parameters().values():
                if parameter.grad is not None:
                    self._updated_by_hand[parameter] = None

    # Where a step ends

    def _leave_batch(self) -> None:
        """The next training batch is coming: close what the last one left open."""
        step = self.machine.open_step
        if step is None:
            return
        self.notice_cleared_gradients()
        last = step.batches[-1] if step.batches else None
        if step.updated or self._ends_with_its_batch(step):
            self.core.end_step()
        elif last is not None and not last.had_backward:
            # It was an evaluation with gradients on, or the loop gave up on it.
            if last.stream is not None and last.stream.had_backward:
                self._irregular_step = step.index
            self.core.batch_left()
        elif _is_all_dropped(step) and self._drops.ends_step(step.passes[-1]):
            self.core.end_step(LoopEvent.STEP_DROPPED)

    def _ends_with_its_batch(self, step: StepRecord) -> bool:
        """Without an optimizer each batch is a step, except evaluation in a run that trains."""
        return not self.core.optimizers.found() and (bool(step.passes) or not self.had_backward)

    def _is_done(self, step: StepRecord) -> bool:
        return bool(step.updated or (step.passes and self._ends_with_its_batch(step)))

    def _begins_iteration(self, step: StepRecord, module: nn.Module, arguments: Arguments) -> bool:
        """Whether the loop is back at a model that it has updated, so the others sit this one out.

        If this misses it, the step is split when an optimizer steps for the second time.
        """
        if not step.updated or self._built_graph or not _torch.builds_graph():
            return False
        outstanding = self.core.optimizers.outstanding(step.updated)
        return (
            all(each in self._sometimes_idle for each in outstanding)
            and holds_any(module, (p for each in step.updated for p in parameters_of(each)))
            and not holds_any(module, (p for each in outstanding for p in parameters_of(each)))
            and not any(tensor.requires_grad for _, tensor in tensors_in(arguments))
        )

    def update_ended(self) -> None:
        self._built_graph = False
        super().update_ended()

    def update_given_up(self) -> None:
        step = self.machine.open_step
        if step is not None and not step.updated:
            self._drops.given_up, self._irregular_step = True, step.index

    def step_over(self, step: StepRecord) -> None:
        if step.updated:
            self._drops.updated()
            self._sometimes_idle.update(self.core.optimizers.outstanding(step.updated))

    def finish(self) -> None:
        for stream in self._pairing.streams:
            self._use_unused(stream, keep=0)
        if (step := self.machine.step) is None:
            return
        by_hand = not self.core.optimizers.count and self._ends_with_its_batch(step)
        if step.updated or by_hand or self.machine.state is State.ABANDONED:
            self.core.end_step()

    # Running a step again

    def can_repeat(self, step: StepRecord) -> bool:
        streams = {fetched.stream for fetched in step.batches}
        return (
            len(streams) == 1
            and all(s and not (s.closed or s.waiting or s.uncertain) for s in streams)
            and all(fetched.can_repeat for fetched in step.batches)
            and all(each.batch is not None for each in step.passes)
            and not (self._reuses_batches or self._irregular_step == step.index)
            and not (len(step.batches) > 1 and _accelerate_is_at_end())
        )

    def _warn_of_pairing(self) -> None:
        self.core.warn_once(
            "uncertain_batch",
            "cannot tell which batch the model works on: the loop passes over batches or draws on "
            "several loaders. Sample ids are withheld while that lasts",
        )


def _is_all_dropped(step: StepRecord) -> bool:
    return bool(step.passes) and all(each.dropped for each in step.passes)


def _accelerate_is_at_end() -> bool:
    """Once its loader has run out, Accelerate updates after every batch that it is handed."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.GradientState().end_of_dataloader)
