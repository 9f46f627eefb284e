"""Gradients that an update uses although an earlier one has used them."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from functools import partial, reduce

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import LossGraph, Step, plain_tensor, tensor_version
from opwatch_plugins.loop_check.graph import leaves_of
from opwatch_plugins.loop_check.handles import Handle, Identity, handles_in
from opwatch_plugins.loop_check.probes import checksum_of, values_of
from opwatch_plugins.loop_check.reporter import NAMES
from opwatch_plugins.loop_check.run import Check, Run, parameters_of

_PROBED = 8  # gradients whose values are read; the others are followed on the host alone


@dataclass
class _Used:
    """A gradient that an update has used."""

    parameter: Handle
    identity: Identity
    version: int

    def gradient(self) -> Tensor | None:
        """None once its parameter has another, or none."""
        gradient = None if (parameter := self.parameter()) is None else parameter.grad
        return gradient if self.identity.is_of(gradient) else None

    def is_kept(self, untouched: bool) -> bool:
        if (gradient := self.gradient()) is None:
            return False
        return not untouched or tensor_version(gradient) == self.version


@dataclass
class _SinceUpdate:
    step: int
    used: list[_Used]
    #: Of some gradients as the update left them, if it got a close look.
    checksums: list[tuple[_Used, Tensor]] | None
    #: Flags that all hold if the gradients were kept: they were never zero, and never changed.
    kept: list[Tensor] = field(default_factory=list)
    #: The backward passes that have reached these gradients, and whether any has run at all.
    backwards: int = 0
    had_backward: bool = False

    def are_unchanged(self) -> list[Tensor]:
        pairs = ((used.gradient(), before) for used, before in self.checksums or ())
        return [(checksum_of(now) == before).all() for now, before in pairs if now is not None]


class NotZeroed(Check):
    """Follows each used gradient until it is gone, and reads values only if it is not.

    Outside the looks it follows one gradient for each optimizer.
    """

    kinds = ("gradients_not_zeroed",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._since = weakref.WeakKeyDictionary[Optimizer, _SinceUpdate]()
        self._sentinels = weakref.WeakKeyDictionary[Optimizer, Handle]()
        # These have had their report. Those clear in a way that takes values to see.
        self._reported, self._costly = weakref.WeakSet[Optimizer](), weakref.WeakSet[Optimizer]()
        self._captured = False

    def after_update(self, optimizer: Optimizer) -> None:
        if self._captured or optimizer in self._reported:
            return
        checksums, used = None, []
        if self.run.looks_at(optimizer):
            if used := _used(self._accumulating(optimizer)):
                self._sentinels[optimizer] = used[-1].parameter
                checksums = [(each, checksum_of(each.gradient())) for each in used[-2:]]
        elif optimizer not in self._costly and (sentinel := self._sentinels.get(optimizer)):
            used = _used([sentinel])
        if used:
            self._since[optimizer] = _SinceUpdate(self.context.step, used, checksums)

    def _accumulating(self, optimizer: Optimizer) -> list[Handle]:
        """Master copies and the like get their gradients by a copy, which needs no clearing."""
        named = self.run.weights.of(optimizer)
        is_sharded = any(hasattr(p, "device_mesh") for p in named.values())
        if not is_sharded and self.run.reached.keys().isdisjoint(named):
            named = {}
        unnamed = (p for p in parameters_of(optimizer) if id(p) in self.run.reached_unnamed)
        handles = handles_in(optimizer)
        return [handles[id(p)] for p in (*unnamed, *named.values())]

    def before_backward(self, graph: LossGraph) -> None:
        for optimizer, since in list(self._since.items()):
            is_first = not since.backwards
            since.used = [each for each in since.used if each.is_kept(untouched=is_first)]
            if not since.used:
                if since.had_backward:
                    self._costly.add(optimizer)
                del self._since[optimizer]
                continue
            since.had_backward = True
            if is_first and not _reaches(graph, optimizer):
                continue
            if is_first and since.checksums is None:
                since.used = _used(self._accumulating(optimizer))
            elif is_first:
                since.kept = since.are_unchanged()  # a decay through `.data` shows only here
            since.backwards += 1
            probed = since.used[:: max(len(since.used) // _PROBED, 1)]
            if flags := [_is_nonzero(each.gradient()) for each in probed]:
                nonzero = torch.stack([each.to(flags[0].device) for each in flags]).any()
                since.kept = [reduce(torch.logical_and, since.kept, nonzero)]

    def before_update(self, step: Step) -> None:
        self._captured = step.captured
        if step.optimizer is None or (since := self._since.pop(step.optimizer, None)) is None:
            return
        if since.had_backward and not since.backwards:
            self._costly.add(step.optimizer)  # each of those graphs was searched in vain
        kept = [e.parameter() for e in since.used if e.is_kept(untouched=not since.backwards)]
        if not kept or step.captured or (step.updates_in_backward and not since.backwards):
            return
        flags = since.kept
        if not since.backwards:
            if since.checksums is None or len(kept) < len(since.used):
                return
            # A CUDA graph may have written new gradients into the same memory.
            flags = [*since.are_unchanged(), _is_nonzero(since.used[-1].gradient())]
        names = [name for p in kept if (name := self.run.weights.names.get(id(p)))]
        optimizer, source = weakref.ref(step.optimizer), self.context.source()
        self.read_later(flags, partial(self._judge, optimizer, since, step.index, names, source))

    def _judge(
        self,
        ref: weakref.ref[Optimizer],
        since: _SinceUpdate,
        step: int,
        names: list[str],
        source: str | None,
        flags: list[Tensor],
    ) -> None:
        optimizer, is_reused = ref(), all(map(bool, flags))
        if optimizer is not None:
            (self._reported if is_reused else self._costly).add(optimizer)
        if is_reused:
            _report_reuse(self, step, since.step, since.backwards, names, source)


def _reaches(graph: LossGraph, optimizer: Optimizer) -> bool:
    """The backward of another model, such as a copy in an inner loop, adds nothing to its own."""
    own = parameters_of(optimizer)
    if any(hasattr(p, "device_mesh") for p in own):  # the graph has gathered copies of them
        return True
    return not set(map(id, own)).isdisjoint(map(id, leaves_of(graph)))


def _used(handles: list[Handle]) -> list[_Used]:
    pairs = ((each, p.grad) for each in handles if (p := each()) is not None)
    return [_Used(each, Identity(g), tensor_version(g)) for each, g in pairs if g is not None]


def _is_nonzero(gradient: Tensor | None) -> Tensor:
    if gradient is not None and gradient.is_sparse and gradient.is_cpu:  # on a GPU it would wait
        gradient = plain_tensor(gradient)
    return values_of(gradient).any()


class FlatNotZeroed(Check):
    """The same under FSDP1, whose gradients show only at an update, or as a graph's flat leaves."""

    kinds = NotZeroed.kinds

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._used_in: int | None = None  # until the loop calls `zero_grad()`
        self._kept: list[Tensor] | None = None

    def is_resting(self) -> bool:
        return self._used_in is None

    def after_update(self, optimizer: Optimizer) -> None:
        if self.run.looking and self.context.engine == "FSDP1":
            is_alone = len(self.context.optimizers) == 1
            self._used_in = self.context.step if is_alone else None

    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        self._used_in = self._kept = None

    def before_backward(self, graph: LossGraph) -> None:
        if self._used_in is not None and self._kept is None:
            self._kept = [_is_nonzero(p.grad) for p in leaves_of(graph)][:_PROBED]

    def before_update(self, step: Step) -> None:
        used_in, kept, self._used_in, self._kept = self._used_in, self._kept, None, None
        if used_in is None or not kept or step.optimizer is None:
            return
        names, source = list(self.run.weights.of(step.optimizer)), self.context.source()
        report = partial(_report_reuse, self, step.index, used_in, len(step.passes), names, source)
        self.read_later(kept, lambda flags: report() if any(flags) else None)


class NotZeroedByHand(Check):
    """The same in a loop without an optimizer, where a change of the weights shows an update."""

    kinds = NotZeroed.kinds

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        #: The step of the last backward, and the checksums of a weight and its gradient after it.
        self._after: tuple[int, str, list[Tensor]] | None = None
        self._reuses = 0

    def is_resting(self) -> bool:
        return self._after is None

    def before_update(self, step: Step) -> None:
        if step.optimizer is None and self.run.looking:
            for name in self._with_gradients()[-1:]:
                self._after = step.index, name, self._checksums(name)

    def before_backward(self, graph: LossGraph) -> None:
        after, self._after = self._after, None
        if after is None or self.context.optimizers or after[1] not in self.run.weights.named:
            return
        (used_in, name, before), step = after, self.context.step
        names, source = self._with_gradients(), self.context.source()

        def judge(read: list[Tensor]) -> None:
            weight, gradient, new_weight, new_gradient = (each.tolist() for each in read)
            is_reused = weight != new_weight and gradient == new_gradient and any(gradient)
            self._reuses = self._reuses + 1 if is_reused else 0
            if self._reuses == 2:
                _report_reuse(self, step, used_in, 1, names, source, by_hand=True)

        self.read_later([*before, *self._checksums(name)], judge)

    def _with_gradients(self) -> list[str]:
        return [name for name, p in self.run.weights.named.items() if p.grad is not None]

    def _checksums(self, name: str) -> list[Tensor]:
        weight = self.run.weights.named[name]
        return [checksum_of(weight), checksum_of(weight.grad)]


def _report_reuse(
    check: Check,
    step: int,
    used_in: int,
    backwards: int,
    names: list[str],
    source: str | None,
    by_hand: bool = False,
) -> None:
    if backwards:
        what = "nothing cleared them, so backward added the new gradients to the old ones"
        advice = "Call optimizer.zero_grad() after each optimizer.step()."
        advice = "Call model.zero_grad() after each update." if by_hand else advice
    else:
        what = "the optimizer stepped again with no backward through them in between"
        advice = "Call optimizer.step() once for each backward. scaler.step() includes it."
    check.report(
        "gradients_not_zeroed",
        f"the update of step {step} uses gradients of {NAMES} that step {used_in} has used "
        f"already: {what}",
        advice,
        cause=tuple(names),
        step=step,
        parameters=names,
        source=source,
        evidence={"used_in_step": used_in, "backward_passes_since": backwards},
    )
