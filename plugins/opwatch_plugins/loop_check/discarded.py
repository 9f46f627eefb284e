"""Gradients that are cleared before any update has used them."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import LossGraph, Pass, Step, tensor_hooks
from opwatch_plugins.loop_check.graph import leaves_of
from opwatch_plugins.loop_check.probes import checksum_of
from opwatch_plugins.loop_check.reporter import NAMES
from opwatch_plugins.loop_check.run import Check, Run, parameters_of

_PROBED = 8  # weights whose values show whether anything updates them
_HABIT = 3  # updates in a row
_PASSES_WITHOUT_UPDATE = 20
_FOLLOWED_PASSES = 16


@dataclass
class _Backward:
    of_pass: Pass
    step: int
    #: The names of the parameters that it reaches, and its line, if it got a close look.
    reaches: set[str] | None
    source: str | None


@dataclass
class _Discard:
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
        self._lost: _Discard | None = None  # since the last update
        self._last_lost: Pass | None = None  # the loop may yet read its input's gradient
        #: What was lost before each of an optimizer's last updates, while something always was.
        self._earlier = weakref.WeakKeyDictionary[Optimizer, list[_Discard]]()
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
        if self._is_done or not self._unused:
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
                "backward passes are cleared, so {} learn only from the rest"
                + ("" if first.unread else ", unless the loop keeps them elsewhere"),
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
            self._lost = _Discard(unused[0].step, source, unused[0].source, set())
            held = self.run.weights.held.values()
            self._lost.unread = not any(map(_has_other_readers, held))
            if not self._had_update:
                self._checksums = self._weight_checksums()
        self._lost.passes += len(unused)
        self._lost.names.update(*(each.reaches or () for each in unused))
        self._last_lost = unused[-1].of_pass
        # An optimizer that the monitor was not given may have used the pass.
        weights = self.run.weights if unused[-1].reaches else None
        if weights and any(id(weights.named.get(n)) not in weights.held for n in self._lost.names):
            self._lost.unread = False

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

    def _report(self, lost: _Discard, message: str, advice: str, meant: bool = False) -> None:
        weights = self.run.weights
        held = [name for name, p in weights.named.items() if id(p) in weights.held]
        names = [name for name in held if name in lost.names] or held
        self.report(
            "gradients_discarded",
            message.format(NAMES),
            advice,
            meant=meant,
            step=lost.step,
            parameters=names,
            source=lost.cleared_at or lost.backward_at,
            evidence={"discarded_passes": lost.passes, "backward_at": lost.backward_at},
        )


def _has_other_readers(parameter: Tensor) -> bool:
    """Hooks see gradients too. Opacus' leave theirs on the parameter, as `grad_sample`."""
    notes = vars(parameter).values()
    return bool(tensor_hooks(parameter)) or any(isinstance(each, Tensor) for each in notes)


@dataclass
class _Starved:
    step: int
    source: str | None
    names: list[str]
    count: int = 0


class OneOfSeveral(Check):
    """One optimizer of several has its gradients cleared before its update, or never steps."""

    kinds = Discarded.kinds

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        #: By the id of an optimizer: what was cleared since the last backward, before its update.
        self._cleared: dict[int, _Starved] = {}
        self._starved: dict[int, _Starved] = {}
        #: Those whose own `zero_grad()` has cleared gradients, and that have never stepped.
        self._idle: dict[int, _Starved] = {}

    def is_resting(self) -> bool:
        return not self._idle

    def before_backward(self, graph: LossGraph) -> None:
        self._cleared = {}

    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        if self.run.steps >= _FOLLOWED_PASSES or len(optimizers := self.context.optimizers) < 2:
            return
        given = parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()
        cleared = {id(p) for p in given if p.grad is not None}
        for optimizer in optimizers if cleared else ():
            names = [n for n, p in self.run.weights.of(optimizer).items() if id(p) in cleared]
            if names:
                found = _Starved(self.context.step, self.context.source(), names)
                self._cleared[id(optimizer)] = found
                if optimizer is owner and not self.run.updates_of(optimizer):
                    self._idle.setdefault(id(optimizer), found)

    def before_update(self, step: Step) -> None:
        if (optimizer := step.optimizer) is None or not (self._cleared or self._idle):
            return
        self._idle.pop(id(optimizer), None)
        if self._idle and self.run.looks_at(optimizer):  # it may have taken their parameters over
            own = self.run.weights.of(optimizer).keys()
            self._idle = {key: e for key, e in self._idle.items() if own.isdisjoint(e.names)}
        cleared, earlier = self._cleared.get(id(optimizer)), self._starved.pop(id(optimizer), None)
        if cleared is None or any(p.grad is not None for p in parameters_of(optimizer)):
            return
        found = self._starved[id(optimizer)] = earlier or cleared
        found.count += 1
        if found.count == _HABIT:
            advice = "Call zero_grad() only after every optimizer has stepped."
            self._report(found, "between backward and their optimizer's update", advice)

    def finish(self) -> None:
        """Until the end, its turn may yet come."""
        for found in self._idle.values() if self.run.updates >= 2 * _HABIT else ():
            advice = "Call that optimizer's step() after backward()."
            self._report(found, "at each step, and their optimizer has never stepped", advice)

    def _report(self, found: _Starved, when: str, advice: str) -> None:
        self.report(
            "gradients_discarded",
            f"the gradients of {NAMES} are cleared {when}",
            advice,
            step=found.step,
            parameters=found.names,
            source=found.source,
            evidence={"updates_of_all_optimizers": self.run.updates},
        )
