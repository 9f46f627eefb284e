"""Runs a step's recorded model calls again, inside the monitor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.batches.stream import Current
from opwatch.bus.calls import Calls
from opwatch.bus.dispatch import Bus, Listener
from opwatch.discovery.models import unwrap
from opwatch.discovery.optimizers import Optimizers
from opwatch.gpu.budget import Budget
from opwatch.recovery import aside
from opwatch.recovery.rollback import PluginStates, Rollback
from opwatch.recovery.snapshot import BufferSnapshot
from opwatch.steps.passes import Pass
from opwatch.steps.recording import MAX_CALLS, RootCall
from opwatch.steps.retention import MAX_KEPT_BYTES
from opwatch.steps.step import Rerun, StepMachine, StepRecord, forwards_of
from opwatch.taps.taps import Taps
from opwatch.tensors.tree import map_tensors, tensors_in

_RELEASED = f"the inputs of earlier passes are kept only up to {MAX_KEPT_BYTES // 2**20} MiB"


class Rerunner:
    """`new_listeners` gives those that want ops now, and did not when the step began."""

    def __init__(
        self,
        machine: StepMachine,
        current: Current,
        bus: Bus,
        taps: Taps,
        optimizers: Optimizers,
        budget: Budget,
        rollback: Rollback,
        plugins: PluginStates,
        new_listeners: Callable[[], Sequence[Listener]],
    ) -> None:
        #: While it is set, nothing that happens is the loop's.
        self.running = False
        self._machine, self._current, self._bus, self._taps = machine, current, bus, taps
        self._models, self._optimizers, self._budget = bus.calls.models, optimizers, budget
        self._rollback, self._plugins, self._new_listeners = rollback, plugins, new_listeners

    def why_not(self, record: StepRecord) -> str | None:
        passes = _live(record)
        calls = [call for each in passes for call in each.recording.calls]
        if record.weights_changed or record.updates_in_backward:
            return "an optimizer had already changed the weights in this step"
        if not self._rollback.taken:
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

    def why_inexact(self, record: StepRecord) -> list[str]:
        calls = [call for each in record.passes for call in each.recording.calls]
        drew = any(c.random_after and not c.random_after.same_as(c.random_before) for c in calls)
        reasons = []
        if self._models.ran_compiled:
            reasons.append(
                "compiled code draws other dropout masks than eager code"
                if drew or not calls
                else "compiled code rounds differently from eager code"
            )
        on_gpu = any(p.is_cuda for p in self._models.parameters().values())
        if on_gpu and not torch.are_deterministic_algorithms_enabled():
            reasons.append("GPU kernels may be nondeterministic")
        return reasons

    @contextmanager
    def run(self, record: StepRecord, zero_gradient: bool) -> Iterator[Rerun]:
        passes, forwards = _live(record), forwards_of(record, self._machine)
        kept = [each for each in passes if not each.recording.released]
        rerun = Rerun(all(each.recording.holds_loss and each.can_rerun for each in kept))
        if len(kept) < len(passes):
            rerun.lacked = f"{len(passes) - len(kept)} of {len(passes)} passes, since {_RELEASED}"
        with self._bus.suspended(), ExitStack() as undo:
            before_draw = self._set_aside(undo)
            self._rollback.start.buffers.restore()
            self._rollback.restore_plugins()
            with self._rerunning(before_draw):
                try:
                    for each in forwards:
                        self._machine.swap_pass(each)
                        self._current.batch = each.batch
                        if each in passes:
                            from_zero = zero_gradient or not rerun.complete
                            _run_pass(self._bus.calls, each, rerun, from_zero)
                        else:
                            _run_for_buffers(self._bus.calls, each)
                except Exception as error:  # the model may not bear a second call, or lack memory
                    if any(map(_torch.is_distributed, self._models.parameters().values())):
                        raise  # the other ranks would wait for this one's shards for ever
                    rerun.error = f"{type(error).__name__}: {error}".partition("\n")[0].strip(": ")
            yield rerun

    def _set_aside(self, undo: ExitStack) -> Callable[[torch.Generator], None]:
        buffers = BufferSnapshot(self._models, self._budget)
        buffers.take()
        undo.callback(self._plugins.load_state, self._plugins.state_to_roll_back())
        undo.callback(buffers.restore)
        undo.callback(self._machine.swap_pass, self._machine.current)
        parameters = [*self._models.parameters().values(), *self._optimizers.parameters()]
        parameters = list({id(p): p for p in parameters}.values())
        aside.set_gradients_aside(undo, parameters)
        aside.keep_attributes(undo, self._models, parameters)
        return aside.keep_generators(undo, self._models)

    @contextmanager
    def _rerunning(self, before_draw: Callable[[torch.Generator], None]) -> Iterator[None]:
        with ExitStack() as undo:
            locator = self._bus.locator
            undo.callback(setattr, self._current, "batch", self._current.batch)
            undo.callback(setattr, locator, "updating", locator.updating)
            undo.callback(setattr, self, "running", False)
            locator.updating, self.running = False, True
            if self._models.ddp is not None:
                aside.use_stand_ins(undo, self._models)
            with self._taps.rerunning(), self._bus.lent(self._new_listeners(), before_draw):
                yield


def _live(record: StepRecord) -> list[Pass]:
    return [each for each in record.passes if not each.dropped]


def _run_for_buffers(calls: Calls, recorded: Pass) -> None:
    """Its gradients were never wanted, but it may have changed a buffer."""
    for call in recorded.recording.calls:
        if (module := call.module()) is not None and call.arguments is not None:
            _call_again(calls, call, module)


def _run_pass(calls: Calls, recorded: Pass, rerun: Rerun, from_zero: bool) -> None:
    roots, gradients = [], []
    for call in recorded.recording.calls:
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
