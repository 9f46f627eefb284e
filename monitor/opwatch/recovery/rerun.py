"""Runs a step's recorded model calls again, inside the monitor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.calls import Calls
from opwatch.discovery.models import unwrap
from opwatch.recovery.snapshot import Snapshot
from opwatch.steps.passes import MAX_CALLS, Pass, RootCall
from opwatch.tensors.rng import RandomState
from opwatch.tensors.tree import map_tensors, tensors_in

if TYPE_CHECKING:
    from opwatch.steps.step import Step
    from opwatch.steps.tracker import Tracker


@dataclass
class Rerun:
    #: Whether the models' outputs held the whole loss. If not, backward started from zero.
    complete: bool
    #: The scalar outputs that went into the loss, or else every output, each with its pass.
    outputs: list[tuple[Pass, Tensor]] = field(default_factory=list)
    #: What cut it short, if anything did.
    error: str | None = None


class Rerunner:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def why_not(self, step: Step) -> str | None:
        passes = _live(step)
        calls = [call for each in passes for call in each.calls]
        if step._applied or step._updates_in_backward:
            return "an optimizer had already changed the weights in this step"
        if not self._tracker.snapshot.taken:
            return "no plugin asked for the state that a rewind needs"
        if not passes:
            return "the step did not call backward()"
        if not calls:
            return "no call of the model was seen: it is called inside compiled code, or not at all"
        if any(each.call_count > MAX_CALLS for each in passes):
            return f"the model was called more than {MAX_CALLS} times before one backward()"
        if all(call.arguments is None or call.module() is None for call in calls):
            return "the model's inputs are computed outside it, with gradients"
        if any(call.overwritten for call in calls):
            return "the model's inputs were overwritten in place"
        return None

    def inexact(self, step: Step) -> list[str]:
        calls = [call for each in step.passes for call in each.calls]
        drew = any(c.random_after and not c.random_after.same_as(c.random_before) for c in calls)
        reasons = []
        if self._tracker.ran_compiled:
            reasons.append(
                "compiled code draws other dropout masks than eager code"
                if drew or not calls
                else "compiled code rounds differently from eager code"
            )
        on_gpu = any(p.is_cuda for p in self._tracker.models.parameters().values())
        if on_gpu and not torch.are_deterministic_algorithms_enabled():
            reasons.append("GPU kernels may be nondeterministic")
        return reasons

    @contextmanager
    def run(self, step: Step, zero_gradient: bool) -> Iterator[Rerun]:
        tracker, passes = self._tracker, _live(step)
        complete = all(
            each._model_holds_loss and all(call.arguments is not None for call in each.calls)
            for each in passes
        )
        rerun, forwards = Rerun(complete), step.forwards
        with ExitStack() as undo:
            self._set_aside(undo)
            tracker.snapshot.restore_buffers()
            tracker.snapshot.restore_plugins()
            with tracker.rerunning():
                try:
                    for each in forwards:
                        tracker.current_pass = each
                        if each in passes:
                            _run_pass(tracker.calls, each, rerun, zero_gradient or not complete)
                        else:
                            _run_for_buffers(tracker.calls, each)
                except Exception as error:  # the model may not bear a second call, or lack memory
                    if any(map(_torch.is_distributed, tracker.models.parameters().values())):
                        raise  # the other ranks would wait for this one's shards for ever
                    rerun.error = f"{type(error).__name__}: {error}".partition("\n")[0].strip(": ")
            yield rerun

    def _set_aside(self, undo: ExitStack) -> None:
        """Arrange for the loop to find everything as it left it."""
        tracker = self._tracker
        after = Snapshot(tracker.models, tracker.host, tracker.budget)
        after.take()
        undo.callback(after.restore_plugins)
        undo.callback(after.restore_buffers)
        undo.callback(RandomState.now().restore)
        undo.callback(setattr, tracker, "current_pass", tracker.current_pass)
        parameters = [*tracker.models.parameters().values(), *tracker.optimizers.parameters()]
        for parameter in {id(p): p for p in parameters}.values():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None


def _live(step: Step) -> list[Pass]:
    return [each for each in step.passes if not each.dropped]


def _run_for_buffers(calls: Calls, recorded: Pass) -> None:
    """Its gradients were never wanted, but it may have changed a buffer."""
    for call in recorded.calls:
        if (module := call.module()) is not None and call.arguments is not None:
            _call_again(calls, call, module)


def _run_pass(calls: Calls, recorded: Pass, rerun: Rerun, from_zero: bool) -> None:
    roots, gradients = [], []
    for call in recorded.calls:
        module = call.module()
        if module is None or call.arguments is None:
            continue
        outputs = dict(tensors_in(_call_again(calls, call, module)))
        for key in call.gradients if rerun.complete else outputs:
            output = outputs[key]
            rerun.outputs.append((recorded, output.detach()))
            if output.requires_grad:
                roots.append(output)
                gradients.append(torch.zeros_like(output) if from_zero else call.gradients[key])
    if roots:
        torch.autograd.backward(roots, gradients)


def _call_again(calls: Calls, call: RootCall, module: nn.Module) -> Any:
    assert call.arguments is not None
    devices = getattr(module, "device_ids", None) if _torch.wrapped_by(module) else None

    def fresh(key: str, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            tensor = tensor.detach().requires_grad_()  # so that its gradient is not added twice
        return tensor.to(devices[0]) if devices else tensor  # as DDP would

    module = unwrap(module)
    args, kwargs = map_tensors(call.arguments, fresh, copy=True)
    with ExitStack() as modes:
        if module.training != call.training:
            for each in module.modules():
                modes.callback(setattr, each, "training", each.training)
            module.train(call.training)
        modes.enter_context(torch.set_grad_enabled(call.grad_enabled))
        for kind in {"cpu", *call.autocast, *filter(torch.is_autocast_enabled, ["cuda"])}:
            dtype = call.autocast.get(kind)
            modes.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        modes.callback(setattr, calls, "rerun_site", None)
        calls.rerun_site = call.site
        call.random_before.restore()
        return (call.function or module)(*args, **kwargs)
