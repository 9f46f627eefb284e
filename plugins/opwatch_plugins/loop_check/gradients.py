"""Trained parameters that never get a gradient, or only zeros."""

from __future__ import annotations

import re
import sys
import weakref
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import Op, Step, tensor_hooks, version
from opwatch_plugins.loop_check.cuts import Cut, Cuts, Reason
from opwatch_plugins.loop_check.membership import FIXED_PART
from opwatch_plugins.loop_check.probes import is_shard, values_of
from opwatch_plugins.loop_check.reporter import NAMES, owner_of
from opwatch_plugins.loop_check.run import Check, Run, is_learning

# The updates that a parameter must go without: if the cause is plain, if it may be a first stage
# of training, if the parameter may only be rarely used, and if the run ends before that.
_SOON, _LATER, _AT_LAST, _LEAST = 8, 50, 500, 8
_CHOSEN_PART = re.compile(r"expert|(heads|tasks|adapters|branches)\.", re.IGNORECASE)
_CUTS: dict[Reason, tuple[str, str]] = {
    "checkpoint": (
        "a reentrant checkpoint builds no graph when none of its inputs requires a gradient",
        "Pass use_reentrant=False to checkpoint(). With transformers, also "
        "model.enable_input_require_grads() cures it.",
    ),
    "detach": (
        "the graph is cut by detach(), .data or a copy into a new tensor",
        "Pass the tensor on as it is, or call requires_grad_(False) on what is to stay fixed.",
    ),
    "no_grad": (
        "they are used only under no_grad()",
        "Move the call out of no_grad(), or call requires_grad_(False) on what is to stay fixed.",
    ),
    "function": (
        "an autograd Function uses them, and returns no gradient for them",
        "Pass them to the Function's apply(), and return their gradients from its backward.",
    ),
    "discrete": (
        "what they compute is only used through an op with whole-number results",
        "Use a differentiable op in its place, or a straight-through estimator.",
    ),
    "item": (
        "what they compute is only used as a Python number",
        "Keep it a tensor: leave out item() or float().",
    ),
}


@dataclass
class _Suspect:
    parameter: weakref.ref[Tensor]
    step: int
    #: Its optimizer's updates without a gradient, and with one that was zero.
    without: int = 0
    zeros: int = 0
    cut: Cut | None = None
    is_used: bool | None = None  # by a forward op; None until ops have been watched
    is_blank: bool = False  # its own values are all zero
    #: A loss reaches it, so it is the loop that takes its gradient away.
    is_withheld: bool = False


@dataclass
class _Watch:
    """One optimizer's parameters that have had nothing but None or zeros so far."""

    suspects: dict[str, _Suspect] = field(default_factory=dict)
    updates: int = 0
    #: Hashes of the sets of parameters that have had a gradient. Sparse routing gives several.
    patterns: set[int] = field(default_factory=set)
    source: str | None = None


class Gradients(Check):
    kinds = ("no_gradient", "zero_gradient")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._watches = weakref.WeakKeyDictionary[Optimizer, _Watch]()
        self._open: list[_Watch] = []  # those with suspects, which outlive their optimizers
        self._settled: set[str] = set()
        self._cuts: Cuts | None = None

    def before_update(self, step: Step) -> None:
        if (optimizer := step.optimizer) is None or step.updates_in_backward:
            return
        watch = self._watches.get(optimizer) or self._watches.setdefault(optimizer, _Watch())
        if self.run.looks_at(optimizer):
            self._add_suspects(watch, optimizer, step.index)
        if not watch.suspects or not is_learning(optimizer):
            return
        if not step.passes or step.passes[-1].dropped or step.captured:
            return
        watch.updates += 1
        norms = step.gradient_norms()
        positions = {id(p): at for at, p in enumerate(norms.parameters)}
        if len(watch.patterns) < 2:
            watch.patterns.add(hash(tuple(positions)))
        having: dict[str, int] = {}
        for name, suspect in list(watch.suspects.items()):
            if (p := suspect.parameter()) is None or not p.requires_grad:
                del watch.suspects[name]
            elif id(p) in positions and values_of(p).numel():
                having[name] = positions[id(p)]
            elif id(p) not in positions:
                suspect.without += 1
                suspect.is_withheld |= self.run.reached.get(name, False)
                if suspect.without == 1 and not suspect.is_withheld:
                    self.run.wanting_ops.add(self)
            else:  # other ranks have all its values
                self._settle(watch, name)
        if having:
            self._note_withheld(watch, having, norms.parameters)
            self.read_later([norms.squares, *step.losses[-1:]], partial(self._count, watch, having))
        if watch.updates in (_SOON, _LATER, _AT_LAST):
            self._judge(watch, is_over=False)

    def _add_suspects(self, watch: _Watch, optimizer: Optimizer, step: int) -> None:
        known = self._settled | watch.suspects.keys()
        if new := {n: p for n, p in self.run.weights.of(optimizer).items() if n not in known}:
            watch.suspects |= {name: _Suspect(weakref.ref(p), step) for name, p in new.items()}
            watch.updates, watch.source = 0, self.context.source()
            others = (each for each in self._open if each.suspects and each is not watch)
            self._open = [*others, watch][-16:]

    def _note_withheld(self, watch: _Watch, having: dict[str, int], all_: list[Tensor]) -> None:
        """A hook may mask a gradient, and one that has been written more than others was zeroed."""
        if watch.updates not in (3, _SOON - 1):
            return
        versions = [0 if p.grad is None else version(p.grad) for p in all_]
        own = set(having.values())
        usual = max((each for at, each in enumerate(versions) if at not in own), default=None)
        blank = []
        for name, at in having.items():
            is_written = usual is not None and versions[at] > usual
            watch.suspects[name].is_withheld |= is_written or bool(tensor_hooks(all_[at]))
            blank.append(values_of(all_[at]).any())

        def note(read: list[Tensor]) -> None:
            for name, has_values in zip(having, read, strict=True):
                if name in watch.suspects:
                    watch.suspects[name].is_blank = not has_values

        self.read_later(blank, note)

    def _count(self, watch: _Watch, having: dict[str, int], read: list[Tensor]) -> None:
        squares = read[0].tolist()
        # A loss that is met exactly, or a group of equal rewards, has no gradient at all.
        is_idle = not any(squares) and not any(each.any() for each in read[1:])
        for name, at in having.items():
            if squares[at] != 0:
                self._settle(watch, name)
            elif name in watch.suspects and not is_idle:
                watch.suspects[name].zeros += 1

    def _settle(self, watch: _Watch, name: str) -> None:
        watch.suspects.pop(name, None)
        self._settled.add(name)

    def on_op(self, op: Op) -> None:
        if self._cuts is None:
            lacking = ((n, s.parameter()) for n, s in self._suspects().items() if s.without)
            self._cuts = Cuts({name: p for name, p in lacking if p is not None})
        self._cuts.on_op(op)

    def ops_over(self) -> None:
        cuts, self._cuts = self._cuts, None
        for name, suspect in self._suspects().items():
            if cuts is not None and suspect.without:
                suspect.cut = suspect.cut or cuts.cut_of(name)
                suspect.is_used = suspect.is_used or cuts.is_used(name)
                suspect.is_withheld |= cuts.is_differentiated(name) and suspect.cut is None

    def _suspects(self) -> dict[str, _Suspect]:
        return {name: each for watch in self._open for name, each in watch.suspects.items()}

    def finish(self) -> None:
        for watch in self._open:
            self._judge(watch, is_over=True)

    def _judge(self, watch: _Watch, is_over: bool) -> None:
        if not watch.suspects:
            return
        weights = self.run.weights
        alive = {n: p for n, s in watch.suspects.items() if (p := s.parameter()) is not None}
        zeros = {name: each for name, each in watch.suspects.items() if each.zeros}
        matrices = [each for n, each in zeros.items() if n in alive and not _is_vector(alive[n])]
        is_deadlock = len(matrices) > 1 and all(each.is_blank for each in matrices)
        learning = set(map(owner_of, self._settled)) - {""}
        groups: dict[tuple[bool, Cut | None, bool | None, bool], list[str]] = {}
        for name, p in alive.items():
            each, is_zero = watch.suspects[name], name in zeros
            cut = None if is_zero else each.cut
            is_plain = is_deadlock if is_zero else cut is not None and cut.reason == "checkpoint"
            needed = _SOON if is_plain else _LATER if cut else _AT_LAST
            count = each.zeros if is_zero else each.without
            if count < (min(needed, _LEAST) if is_over else needed) - 3:
                continue
            # A bias cancels out of a softmax, a batch norm or a difference of two scores.
            cancels = is_zero and _is_vector(p) and owner_of(name) in learning
            if each.is_withheld or cancels or id(p) in self.run.explained:
                self._settle(watch, name)
                continue
            # Other ranks' parts of it may have gradients, as those of an embedding do.
            is_partial = is_zero and is_shard(p)
            may_rest = is_partial or _may_rest(name, weights.lineage(p), cut, is_zero, watch)
            meant = may_rest and not is_plain
            groups.setdefault((is_zero, cut, each.is_used, meant), []).append(name)
        for (is_zero, cut, is_used, meant), names in groups.items():
            first = watch.suspects[names[0]]
            if is_zero:
                self._report_zeros(watch, names, first, is_deadlock, meant)
            else:
                self._report_missing(watch, names, first, cut, is_used, meant)
            for name in names:
                self._settle(watch, name)

    def _report_zeros(
        self, watch: _Watch, names: list[str], first: _Suspect, is_deadlock: bool, meant: bool
    ) -> None:
        why, advice = "", "Look for a factor or a mask of zero, dead units, or round() or sign()."
        parameters = (watch.suspects[name].parameter() for name in names)
        whose = "this rank's" if any(p is not None and is_shard(p) for p in parameters) else "the"
        if is_deadlock:
            why = ": these weights are all zero, and each holds the others' gradients at zero"
            advice = "Of two factors, start only one at zero."
        self.report(
            "zero_gradient",
            f"{whose} gradients of {NAMES} have been exactly zero in {first.zeros} updates{why}",
            advice,
            cause=tuple(names),
            meant=meant,
            step=first.step,
            parameters=names,
            source=watch.source,
            evidence={"updates": first.zeros, "weights_are_zero": is_deadlock},
        )

    def _report_missing(
        self,
        watch: _Watch,
        names: list[str],
        first: _Suspect,
        cut: Cut | None,
        is_used: bool | None,
        meant: bool,
    ) -> None:
        why = "the loss does not depend on them"
        advice = "Use them in the forward pass, or remove them from the model."
        evidence: dict[str, object] = {"updates": first.without, "used": is_used}
        if cut is not None:
            why, advice = _CUTS[cut.reason]
            evidence |= {"cut": cut.reason, "op": cut.op, "cut_in": cut.module}
        elif is_used:
            why = "the forward pass uses them, but its result does not reach the loss"
            advice = "Assign the layer's result and pass it on, or remove the layer."
        elif is_used is not None:
            why = "the forward pass does not use them"
        self.report(
            "no_gradient",
            f"the optimizer holds {NAMES}, which got no gradient in {first.without} updates: {why}",
            advice,
            cause=tuple(names),
            meant=meant,
            step=first.step,
            parameters=names,
            source=watch.source if cut is None else cut.source,
            evidence=evidence,
        )


def _is_vector(parameter: Tensor) -> bool:
    return len(getattr(parameter, "whole_shape", parameter.shape)) < 2


def _may_rest(
    name: str, lineage: list[nn.Module], cut: Cut | None, is_zero: bool, watch: _Watch
) -> bool:
    """Whether it looks like a frozen part, or like one of several among which the model picks."""
    if not lineage or FIXED_PART.search(name) or (lineage[-1].training and not lineage[0].training):
        return True
    if cut is not None:
        return cut.reason == "no_grad" or any(map(_is_from_library, lineage[:2]))
    # Among several like parts, a mask may pick. If the graph varies, any part may have its turn.
    chooser = nn.ModuleList | nn.ModuleDict if is_zero else nn.ModuleDict
    if _CHOSEN_PART.search(name) or any(isinstance(each, chooser) for each in lineage[:-1]):
        return True
    return len(watch.patterns) > 1 or any(map(_is_from_library, lineage))


def _is_from_library(module: nn.Module) -> bool:
    """An installed model has parts, such as a pooler, that only some of its tasks use."""
    home = type(module).__module__
    path = getattr(sys.modules.get(home), "__file__", None) or ""
    return not home.startswith("torch.") and ("site-packages" in path or "dist-packages" in path)
