"""Runs a step's recorded calls again, inside the monitor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.batches.stream import Current
from opwatch.bus.dispatch import Bus, Listener
from opwatch.discovery.optimizers import Optimizers, parameters_of
from opwatch.distributed.agreement import Agreement
from opwatch.distributed.groups import is_distributed
from opwatch.engines.engine import Engine
from opwatch.gpu.budget import Budget
from opwatch.losses.measuring import Measurer
from opwatch.recovery import aside
from opwatch.recovery.playback import Playback
from opwatch.recovery.rollback import PluginStates, Rollback
from opwatch.recovery.snapshot import BufferSnapshot
from opwatch.steps.machine import Outcome
from opwatch.steps.passes import Pass
from opwatch.steps.recording import BackwardCall, Entry, RootCall
from opwatch.steps.retention import MAX_KEPT_BYTES
from opwatch.steps.step import Rerun, StepMachine, StepRecord, Without, forwards_of
from opwatch.steps.tape import Tape
from opwatch.taps.taps import Taps
from opwatch.tensors.frames import tensors_near
from opwatch.tensors.tree import tensors_in

_RELEASED = f"the inputs of earlier passes are kept only up to {MAX_KEPT_BYTES // 2**20} MiB"


class Rerunner:
    """`new_listeners` gives those that want ops now, and did not when the step began."""

    def __init__(
        self,
        machine: StepMachine,
        current: Current,
        bus: Bus,
        taps: Taps,
        tape: Tape,
        optimizers: Optimizers,
        budget: Budget,
        rollback: Rollback,
        plugins: PluginStates,
        new_listeners: Callable[[], Sequence[Listener]],
        measurer: Measurer,
        agreement: Agreement,
    ) -> None:
        #: While it is set, nothing that happens is the loop's.
        self.running = False
        self._machine, self._current, self._bus = machine, current, bus
        self._taps, self._tape, self._measurer = taps, tape, measurer
        self._agreement = agreement
        self._models, self._optimizers, self._budget = bus.calls.models, optimizers, budget
        self._rollback, self._plugins, self._new_listeners = rollback, plugins, new_listeners

    def why_not(self, record: StepRecord) -> str | None:
        passes = _live(record) or [each for each in self._passes(record)[-1:] if each.call_count]
        if record.updates_in_backward or (record.weights_changed and not passes):
            return "an optimizer had already changed the weights in this step"
        if not (self._rollback.taken or record.outcome is Outcome.PENDING):
            return "no plugin asked for the state that a rewind needs"
        if self._agreement.obstacle and (self._models.engines or self._needs_other_ranks()):
            return self._agreement.obstacle
        if not passes:
            return "the step did not call backward()"
        entries = [entry for each in passes for entry in each.recording.entries]
        calls = [call for each in passes for call in each.recording.calls]
        reaches_loss = any(s.entry for e in entries if type(e) is BackwardCall for s in e.sources)
        if not calls and (self._models.ran_compiled or not reaches_loss):
            return "no call of the model was seen: it is called inside compiled code, or not at all"
        if any(each.recording.is_overwritten for each in passes):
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

    def _needs_other_ranks(self) -> bool:
        """Whether a forward pass runs collectives."""
        syncs = any(isinstance(each, nn.SyncBatchNorm) for each in self._models.modules())
        sharded = any(map(_torch.is_distributed, self._models.parameters().values()))
        gathers = any(engine.gathers_weights for engine in self._models.engines)
        return sharded or gathers or (syncs and is_distributed())

    def run(
        self, record: StepRecord, zero_gradient: bool, without: Without | None
    ) -> AbstractContextManager[Rerun]:
        """Passes from before an applied update only make what later ones may have used."""
        passes, live = self._passes(record), _live(record)
        if without is not None:
            passes = [each for each in passes if each.number <= record.passes[-1].number]
        applied = record.passes[record.passes_applied - 1].number if record.passes_applied else -1
        updated = [p for each in record.updated for p in parameters_of(each)]

        def play(playback: Playback, rerun: Rerun) -> None:
            for each in (each for each in passes if each.number <= applied):
                playback.stale = {id(same) for p in updated for same in (p, playback.weight(p))}
                self._play(playback, each, rerun, backward=False)
            if record.weights_changed:
                self._rollback.restore_after_update()
            playback.stale = ()
            for each in (each for each in passes if each.number > applied):
                if not (zero_gradient and each is passes[-1] and each not in live):
                    self._play(playback, each, rerun, each in live, zero_gradient, without)
            rerun.complete &= not playback.was_cut

        lost = sum(each.recording.released for each in live)
        rerun = Rerun(complete=True, from_start=all(each.recording.from_start for each in live))
        rerun.lacked = f"{lost} of {len(live)} passes, since {_RELEASED}" if lost else None
        return self._rerun(passes, rerun, play, self._models.engines)

    def run_to_error(self, tensors: list[Tensor]) -> AbstractContextManager[Rerun]:
        """The pass in progress, without a backward, and with a last call that raised."""
        current, makers = self._machine.current, list(map(self._tape.maker_of, tensors))
        rerun = Rerun(complete=False, from_start=current.recording.from_start)
        entries = current.recording.entries

        def play(playback: Playback, rerun: Rerun) -> None:
            if self._needs_other_ranks():
                rerun.error = "it would need the other ranks"
                return
            try:
                with self._as_at_its_start(current):
                    for entry in entries:
                        if type(entry) is not BackwardCall and (
                            not entry.failed or entry is entries[-1]
                        ):
                            self._call(playback, current, entry)
            finally:
                found = (playback.result(*maker) for maker in makers if maker is not None)
                rerun.suspects += [tensor for tensor in found if tensor is not None]

        return self._rerun([current], rerun, play, ())

    def _passes(self, record: StepRecord) -> list[Pass]:
        """With the one in progress, which has what the loop did to the gradients."""
        passes, current = forwards_of(record, self._machine), self._machine.current
        return (
            passes if current in passes or record is not self._machine.step else [*passes, current]
        )

    @contextmanager
    def _rerun(
        self,
        passes: list[Pass],
        rerun: Rerun,
        play: Callable[[Playback, Rerun], None],
        engines: Sequence[Engine],
    ) -> Iterator[Rerun]:
        """`engines` are those whose backward will run."""
        shards = self._models.shards
        entries = [entry for each in passes for entry in each.recording.entries]
        with self._bus.suspended(), ExitStack() as undo:
            weights = {id(p): p for p in self._weights()}
            buffers = self._models.buffers(written_parameters=True)
            made = {name: self._tape.maker_of(tensor) for name, tensor in buffers.items()}
            before_draw = self._set_aside(
                undo, [p for p in weights.values() if not shards.holds(p)]
            )
            shards.set_aside(undo, engines)
            self._rollback.restore_buffers()
            self._rollback.restore_plugins()
            with self._rerunning(weights, before_draw):
                playback = Playback(self._bus, entries, weights, self._tape.still_alive())
                try:
                    play(playback, rerun)
                except Exception as error:  # the model may not bear a second call, or lack memory
                    if engines or any(map(_torch.is_distributed, weights.values())):
                        raise  # the other ranks would wait for this one's shards for ever
                    rerun.error = f"{type(error).__name__}: {error}".partition("\n")[0].strip(": ")
                    rerun.suspects += tensors_near(error)
            if engines:
                shards.show_gradients()
            for name, maker in made.items():
                if maker is not None and (again := playback.result(*maker)) is not None:
                    rerun.buffers[name] = again
            yield rerun

    def _play(
        self,
        playback: Playback,
        of_pass: Pass,
        rerun: Rerun,
        backward: bool,
        from_zero: bool = False,
        without: Without | None = None,
    ) -> None:
        def leave_out(roots: list[Tensor]) -> None:
            if samples := (without or {}).get(of_pass):
                with self._bus.suspended():
                    rerun.left_out &= of_pass.leave_out(self._measurer, samples, roots)

        outputs: list[Tensor] = []
        playback.is_after_backward = not of_pass.recording.calls and not backward
        with self._as_at_its_start(of_pass):
            for entry in (each for each in of_pass.recording.entries if not each.failed):
                if not isinstance(entry, BackwardCall):
                    result = self._call(playback, of_pass, entry)
                    if backward and isinstance(entry, RootCall):
                        outputs += _to_differentiate(result)
                elif backward:
                    # A loss made of scaled gradients, such as a penalty, overflows with the scale.
                    is_scaled = from_zero and of_pass.loss_follows_scale
                    losses = None if is_scaled else playback.backward(entry, from_zero, leave_out)
                    if losses is None:
                        rerun.complete, losses = False, [t.detach() for t in outputs if not t.dim()]
                        torch.autograd.backward(outputs, list(map(torch.zeros_like, outputs)))
                    for engine in self._models.engines:
                        engine.rerun_backward_ended()
                    rerun.outputs += [(of_pass, loss) for loss in losses]

    def _call(self, playback: Playback, of_pass: Pass, entry: Entry) -> Any:
        if not isinstance(entry, RootCall):
            try:
                return playback.call(entry)
            except Exception:  # what depends on it then lacks an argument
                if entry.failed:
                    raise
                return None
        owner: Pass = entry.evaluation or of_pass
        self._machine.swap_pass(owner)
        self._current.batch, self._current.training = owner.batch, entry.evaluation is None
        of_pass.call_count += entry.evaluation is None
        try:
            return playback.call(entry)
        except Exception:
            if entry.failed or entry.grad_enabled or self._needs_other_ranks():
                raise
            return None  # the loop may have cast or moved the model for this call alone
        finally:
            self._machine.swap_pass(of_pass)
            self._current.batch, self._current.training = of_pass.batch, True

    @contextmanager
    def _as_at_its_start(self, of_pass: Pass) -> Iterator[None]:
        self._machine.swap_pass(of_pass)
        self._current.batch = of_pass.batch
        count, of_pass.call_count = of_pass.call_count, 0
        try:
            yield
        finally:
            of_pass.call_count = count

    def _weights(self) -> list[Tensor]:
        return [*self._models.parameters().values(), *self._optimizers.parameters()]

    def _set_aside(
        self, undo: ExitStack, weights: list[Tensor]
    ) -> Callable[[torch.Generator], None]:
        buffers = BufferSnapshot(self._models, self._budget)
        buffers.take()
        undo.callback(self._plugins.load_state, self._plugins.state_to_roll_back())
        undo.callback(buffers.restore)
        undo.callback(self._machine.swap_pass, self._machine.current)
        aside.set_gradients_aside(undo, weights)
        aside.keep_attributes(undo, self._models, weights)
        return aside.keep_generators(undo, self._models)

    @contextmanager
    def _rerunning(
        self, weights: dict[int, Tensor], before_draw: Callable[[torch.Generator], None]
    ) -> Iterator[None]:
        with ExitStack() as undo:
            locator = self._bus.locator
            undo.callback(vars(self._current).update, dict(vars(self._current)))
            undo.callback(setattr, locator, "updating", locator.updating)
            undo.callback(setattr, self, "running", False)
            locator.updating, self.running = False, True
            own = (p for p in weights.values() if not self._models.shards.holds(p))
            if self._models.ddps or any(map(_torch.has_accumulation_hooks, own)):
                weights.update(aside.use_stand_ins(undo, self._models))
            with self._taps.rerunning(), self._bus.lent(self._new_listeners(), before_draw):
                yield


def _live(record: StepRecord) -> list[Pass]:
    """The passes whose gradients the coming update would apply."""
    return [each for each in record.passes[record.passes_applied :] if not each.dropped]


def _to_differentiate(output: Any) -> list[Tensor]:
    """Where the way to the loss is unknown: the model's own losses, or else all its outputs."""
    tensors = [tensor for _, tensor in tensors_in(output) if tensor.requires_grad]
    return [tensor for tensor in tensors if not tensor.dim()] or tensors
