"""What happens around each outermost call of a watched module."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from opwatch import _torch
from opwatch.bus.calls import Arguments
from opwatch.errors import OpwatchError
from opwatch.steps.passes import Pass, RootCall, batch_size
from opwatch.tensors.tree import tensors_in

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker


class Forwards:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def before_root(self, module: nn.Module, arguments: Arguments) -> RootCall | Pass | None:
        tracker = self._tracker
        if tracker.is_rerun:
            return None
        tracker.updates.forget_failed()
        tracker.intake.calls_hidden = False
        with tracker.bus.collector.catching_up(), tracker.bus.paused():
            self._inspect_callers()
            evaluation = tracker.evaluation.includes(module)
            handed = tracker.pairing.for_call(id(module), arguments, evaluation)
            tracker.evaluation.paired(module, handed, evaluation)
        learned = tracker.step is not None and bool(tracker.step.passes)
        if learned and handed is None and not (evaluation or tracker.optimizers.found()):
            tracker.end()  # with neither batches nor an optimizer, each pass is a step
        tracker.intake.use(handed, evaluation)
        with tracker.bus.paused():
            if evaluation:
                tracker.taps.evaluation_call()
                interrupted, tracker.current_pass = tracker.current_pass, Pass(None)
                self._join_pass(arguments)
                return interrupted
            if tracker.snapshot.taken and tracker.known_models != tracker.models.generation:
                tracker.snapshot.extend()
                tracker.known_models = tracker.models.generation
            self._join_pass(arguments)
            return tracker.current_pass._record(module, arguments) if tracker.records else None

    def after_root(self, token: RootCall | Pass | None, output: Any) -> None:
        tracker = self._tracker
        if token is None:
            return
        with tracker.bus.paused():
            if isinstance(token, RootCall):
                token.returned(output)
                if self._is_inference():
                    self._show_evaluation(output)
                return
            try:
                self._show_evaluation(output)
            finally:
                tracker.current_pass = token

    def record_whole(self, call: RootCall, loss: Any) -> None:
        """`call` held the model calls of this pass and computed its loss, so a rerun repeats it."""
        tracker = self._tracker
        call.returned(loss)
        self._join_pass(call.arguments or ((), {}))
        tracker.current_pass._release_graph()
        tracker.current_pass.calls, tracker.current_pass.call_count = [call], 1

    def _show_evaluation(self, output: Any) -> None:
        tracker = self._tracker
        if tracker.host.functions("on_evaluation"):
            tracker.host.hook.on_evaluation(outputs=[t for _, t in tensors_in(output)])

    def _is_inference(self) -> bool:
        """In a run that has never trained, each batch is a step, but its output is all there is."""
        tracker = self._tracker
        recording = torch.is_grad_enabled() or _torch.in_custom_function()
        return not (recording or tracker.optimizers.any_found or tracker.backwards.seen)

    def _join_pass(self, arguments: Arguments) -> None:
        tracker = self._tracker
        current = tracker.current_pass
        if not current.call_count or current.batch is not tracker.batch:
            current.batch = tracker.batch
            current.size = batch_size(current.batch, arguments)
        current.call_count += 1

    def _inspect_callers(self) -> None:
        tracker = self._tracker
        frame: Any = sys._getframe(1)
        tracker.ran_compiled |= tracker.models.compiled
        while frame is not None and tracker.steps_ended < 3:
            tracker.ran_compiled |= _torch.is_compile_wrapper(frame)
            if frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining"):
                raise OpwatchError("opwatch does not support torch.distributed.pipelining")
            frame = frame.f_back
        if tracker.ran_compiled and tracker.calls.detailed:
            tracker.warn_once(
                "compiled_runs_eagerly",
                "compiled code runs eagerly in the steps where a plugin needs its ops or modules",
            )
