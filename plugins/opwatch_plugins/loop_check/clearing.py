"""Gradients that are cleared too late or too early."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import LossGraph, Pass, Step, version
from opwatch_plugins.loop_check.graph import leaves_of
from opwatch_plugins.loop_check.probes import checksum_of, values_of
from opwatch_plugins.loop_check.reporter import NAMES
from opwatch_plugins.loop_check.run import Check, Run, parameters_of

_PROBED = 8  # gradients whose values are read; the others are followed on the host alone
_HABIT = 3  # updates in a row
_PASSES_WITHOUT_UPDATE = 20
_FOLLOWED_PASSES = 16


@dataclass
class _Used:
    """A gradient that an update has used."""

    parameter: weakref.ref[Tensor]
    gradient: weakref.ref[Tensor]
    version: int

    def is_kept(self, untouched: bool) -> bool:
        parameter, gradient = self.parameter(), self.gradient()
        if parameter is None or gradient is None or parameter.grad is not gradient:
            return False
        return not untouched or version(gradient) == self.version


@dataclass
class _SinceUpdate:
    step: int
    used: list[_Used]
    #: Of some gradients as the update left them, if it got a close look.
    checksums: list[Tensor] | None
    #: For each backward since, whether each probed gradient was other than zero before it.
    nonzero: list[Tensor] = field(default_factory=list)
    backwards: int = 0


class NotZeroed(Check):
    """Follows each used gradient until it is gone, and reads values only if it is not.

    Outside the looks it follows one gradient for each optimizer.
    """

    kinds = ("gradients_not_zeroed",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._since = weakref.WeakKeyDictionary[Optimizer, _SinceUpdate]()
        self._sentinels = weakref.WeakKeyDictionary[Optimizer, weakref.ref[Tensor]]()
        # These have had their report. Those clear in a way that takes values to see.
        self._reported, self._costly = weakref.WeakSet[Optimizer](), weakref.WeakSet[Optimizer]()
        self._captured = False

    def after_update(self, optimizer: Optimizer) -> None:
        if self._captured or optimizer in self._reported:
            return
        checksums, parameters = None, []
        if self.run.looks_at(optimizer):
            named = self.run.weights.of(optimizer)
            # Master copies and the like get their gradients by a copy, which needs no clearing.
            if not self.run.reached.keys().isdisjoint(named):
                parameters = [p for p in named.values() if p.grad is not None]
            if parameters:
                self._sentinels[optimizer] = weakref.ref(parameters[-1])
                checksums = [checksum_of(p.grad) for p in parameters[-2:]]
        elif optimizer not in self._costly and (sentinel := self._sentinels.get(optimizer)):
            parameters = [p for p in (sentinel(),) if p is not None]
        if used := _used(parameters):
            self._since[optimizer] = _SinceUpdate(self.context.step, used, checksums)

    def before_backward(self, graph: LossGraph) -> None:
        for optimizer, since in list(self._since.items()):
            is_first = not since.backwards
            since.used = [each for each in since.used if each.is_kept(untouched=is_first)]
            if not since.used:
                if not is_first:
                    self._costly.add(optimizer)
                del self._since[optimizer]
                continue
            if is_first and since.checksums is None:
                since.used = _used([*self.run.weights.of(optimizer).values()])
            since.backwards += 1
            if since.backwards <= _FOLLOWED_PASSES:
                probed = since.used[:: max(len(since.used) // _PROBED, 1)]
                flags = [_is_nonzero(each.gradient()) for each in probed]
                since.nonzero.append(torch.stack([f.to(flags[0].device) for f in flags]).any())

    def before_update(self, step: Step) -> None:
        self._captured = step.captured
        if step.optimizer is None or (since := self._since.pop(step.optimizer, None)) is None:
            return
        kept = [e.parameter() for e in since.used if e.is_kept(untouched=not since.backwards)]
        if not kept or step.captured or (step.updates_in_backward and not since.backwards):
            return
        flags = since.nonzero
        if not since.backwards:
            if since.checksums is None or len(kept) < len(since.used):
                return
            # A CUDA graph may have written new gradients into the same memory.
            now = [checksum_of(p.grad) for p in kept[-2:] if p is not None]
            flags = [((a == b) & (a != 0)).any() for a, b in zip(since.checksums, now, strict=True)]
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
        if not is_reused:
            return
        if since.backwards:
            what = "nothing cleared them, so backward added the new gradients to the old ones"
            advice = "Call optimizer.zero_grad() after each optimizer.step()."
        else:
            what = "the optimizer stepped again with no backward in between"
            advice = "Call optimizer.step() once for each backward. scaler.step() includes it."
        self.report(
            "gradients_not_zeroed",
            f"the update of step {step} uses gradients of {NAMES} that step {since.step} has "
            f"used already: {what}",
            advice,
            cause=tuple(names),
            step=step,
            parameters=names,
            source=source,
            evidence={"used_in_step": since.step, "backward_passes_since": since.backwards},
        )


def _used(parameters: list[Tensor]) -> list[_Used]:
    pairs = ((p, p.grad) for p in parameters)
    return [_Used(weakref.ref(p), weakref.ref(g), version(g)) for p, g in pairs if g is not None]


def _is_nonzero(gradient: Tensor | None) -> Tensor:
    if gradient is not None and gradient.is_sparse:
        return torch.tensor(gradient.detach().sparse_dim() > 0 and _has_entries(gradient))
    return values_of(gradient).any()


def _has_entries(sparse: Tensor) -> bool:
    """Zeroing a sparse tensor removes its entries. Counting them on a GPU would be a wait."""
    return sparse.is_cpu and bool(sparse.coalesce().values().any())


@dataclass
class _Backward:
    of_pass: Pass
    step: int
    #: The names of the parameters that it reaches, and its line, if it got a close look.
    reaches: set[str] | None
    source: str | None


@dataclass
class _Loss:
    """Backward passes whose gradients were cleared with no update in between."""

    step: int
    cleared_at: str | None
    backward_at: str | None
    names: set[str]
    passes: int = 0
    #: Whether the loop is known not to have looked at any of those gradients.
    unread: bool = True


class Discarded(Check):
    """A loop that has read the gradients, as SAM and adversarial training do, may discard them."""

    kinds = ("gradients_discarded",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._unused: list[_Backward] = []
        self._lost: _Loss | None = None  # since the last update
        self._last_lost: Pass | None = None  # the loop may yet read its input's gradient
        #: What was lost before each of an optimizer's last updates, while something always was.
        self._earlier = weakref.WeakKeyDictionary[Optimizer, list[_Loss]]()
        self._backwards = 0
        self._had_update = self._is_done = False
        self._checksums: list[Tensor] | None = None  # of some weights, at the first loss

    def before_backward(self, graph: LossGraph) -> None:
        self._notice_dropped()
        self._backwards += 1
        if self._is_done:
            return
        reaches = source = None
        if self._backwards <= _FOLLOWED_PASSES:
            names = self.run.weights.names
            reaches = {names[id(p)] for p in leaves_of(graph) if id(p) in names}
        if reaches is not None or self._lost or self._earlier:
            source = self.context.source()
        backward = _Backward(self.context.current_pass, self.context.step, reaches, source)
        self._unused = [*self._unused[-_FOLLOWED_PASSES:], backward]

    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        if not self._unused:
            return
        is_all = self._unused[-1].of_pass.dropped
        if not is_all and isinstance(owner, Optimizer) and self._unused[-1].reaches:
            is_all = self._unused[-1].reaches <= self.run.weights.of(owner).keys()
        if is_all:
            self._lose(self.context.source())

    def before_update(self, step: Step) -> None:
        self._notice_dropped()
        lost, used, self._lost, self._unused = self._lost, self._unused, None, []
        self._had_update = True
        if step.optimizer is None or step.captured:
            return
        earlier = self._earlier.pop(step.optimizer, []) if self._earlier else []
        if lost is None:
            return
        earlier = self._earlier[step.optimizer] = [*earlier[1 - _HABIT :], lost]
        if len(earlier) < _HABIT or len({each.passes for each in earlier}) > 1:
            return
        first, gradients = earlier[0], [p.grad for p in parameters_of(step.optimizer)]
        self._is_done = True
        self._earlier.clear()
        if not used:
            if first.unread or all(each is None for each in gradients):
                self._report(
                    first,
                    "the gradients of {} are cleared between backward and the update, which "
                    "therefore has none",
                    "Move zero_grad() before backward(), or after optimizer.step().",
                )
        elif first.unread or (lost.backward_at == used[-1].source and lost.passes > 1):
            self._report(
                first,
                f"before each update, the gradients of {lost.passes} of {lost.passes + len(used)} "
                "backward passes are cleared, so {} learn only from the rest",
                "Call zero_grad() once for each update, right after optimizer.step().",
                meant=not first.unread,
            )

    def on_step_end(self, step: Step) -> None:
        self._notice_dropped()

    def finish(self) -> None:
        self._notice_dropped()
        self._judge_missing_update(least=_HABIT, is_over=True)

    def _notice_dropped(self) -> None:
        """The loop may set each `grad` to None itself."""
        if self._unused and self._unused[-1].of_pass.dropped:
            self._lose(None)
        last, self._last_lost = self._last_lost, None
        if last is not None and self._lost is not None:
            self._lost.unread &= last.gradients_read is False
            self._judge_missing_update(least=_PASSES_WITHOUT_UPDATE, is_over=False)

    def _lose(self, source: str | None) -> None:
        unused, self._unused = self._unused, []
        if self._lost is None:
            self._lost = _Loss(unused[0].step, source, unused[0].source, set())
            if not self._had_update:
                self._checksums = self._weight_checksums()
        self._lost.passes += len(unused)
        self._lost.names.update(*(each.reaches or () for each in unused))
        self._last_lost = unused[-1].of_pass

    def _weight_checksums(self) -> list[Tensor]:
        trained = [p for p in self.run.weights.held.values() if p.requires_grad]
        return [checksum_of(p) for p in trained[-_PROBED:]]

    def _judge_missing_update(self, least: int, is_over: bool) -> None:
        """A loop may time or warm up its backward first, so until the end it is only told."""
        lost, before = self._lost, self._checksums
        if lost is None or not before or self._had_update or not lost.unread:
            return
        if lost.passes < least or (not is_over and lost.passes % least):
            return

        def judge(values: list[Tensor]) -> None:
            if all(map(torch.equal, values[: len(before)], values[len(before) :])):
                self._report(
                    lost,
                    f"the gradients of {{}} have been cleared after each of {lost.passes} backward "
                    "passes, and no optimizer has stepped",
                    "Call optimizer.step() after backward().",
                    meant=not is_over and lost.passes < 5 * least,
                )

        self.read_later([*before, *self._weight_checksums()], judge)

    def _report(self, lost: _Loss, message: str, advice: str, meant: bool = False) -> None:
        weights = self.run.weights
        held = [name for name, p in weights.named.items() if id(p) in weights.held]
        names = [name for name in held if name in lost.names] or held
        self.report(
            "gradients_discarded",
            message.format(NAMES if names else "the weights"),
            advice,
            meant=meant,
            step=lost.step,
            parameters=names,
            source=lost.cleared_at or lost.backward_at,
            evidence={"discarded_passes": lost.passes, "backward_at": lost.backward_at},
        )
