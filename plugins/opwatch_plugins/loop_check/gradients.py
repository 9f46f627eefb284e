"""Trained parameters that never get a gradient, or only zeros."""

from __future__ import annotations

import re
import sys
import weakref
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import Op, Step, tensor_hooks, tensor_version
from opwatch_plugins.loop_check.cuts import Cut, Cuts, Reason
from opwatch_plugins.loop_check.handles import Handle, handles_in
from opwatch_plugins.loop_check.membership import FIXED_PART
from opwatch_plugins.loop_check.probes import is_shard, values_of
from opwatch_plugins.loop_check.reporter import NAMES, owner_of
from opwatch_plugins.loop_check.run import Check, Run, is_learning

# The updates that a parameter must go without: if the cause is plain, if it may be a first stage
# of training, if the parameter may only be rarely used, and if the run ends before that.
_SOON, _LATER, _AT_LAST, _LEAST = 8, 50, 500, 6
_UNDER_WAY = 3  # updates whose norms may not have reached the host yet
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


@dataclass(frozen=True)
class _Traits:
    """What a verdict needs to know of a parameter. The script may have freed it by then."""

    key: int
    is_vector: bool
    is_shard: bool
    looks_frozen: bool
    #: It is in one of several parts among which a model picks, or in a list of like parts.
    is_chosen: bool
    is_listed: bool
    #: How many modules above it the first of an installed model is, if any is.
    library_depth: int | None

    @classmethod
    def of(cls, name: str, parameter: Tensor, lineage: list[nn.Module]) -> _Traits:
        is_in_eval_part = bool(lineage) and lineage[-1].training and not lineage[0].training
        return cls(
            id(parameter),
            len(getattr(parameter, "whole_shape", parameter.shape)) < 2,
            is_shard(parameter),
            not lineage or is_in_eval_part or bool(FIXED_PART.search(name)),
            bool(_CHOSEN_PART.search(name))
            or any(isinstance(each, nn.ModuleDict) for each in lineage[:-1]),
            any(isinstance(each, nn.ModuleList) for each in lineage),
            next((at for at, each in enumerate(lineage) if _is_from_library(each)), None),
        )

    def may_rest(self, cut: Cut | None, is_zero: bool, graph_varies: bool) -> bool:
        """Whether it probably goes without a gradient on purpose."""
        if cut is not None:
            return self.looks_frozen or cut.reason == "no_grad" or self.library_depth in (0, 1)
        # A mask may pick among like parts, and other ranks' shards may have gradients.
        if is_zero and (self.is_listed or self.is_shard):
            return True
        return self.looks_frozen or self.is_chosen or graph_varies or self.library_depth is not None


@dataclass
class _Suspect:
    parameter: Handle
    step: int
    #: Its optimizer's updates without a gradient, and with one that was zero.
    without: int = 0
    zeros: int = 0
    cut: Cut | None = None
    is_used: bool | None = None  # by a forward op; None until ops have been watched
    is_blank: bool = False  # its own values are all zero
    #: A loss reaches it, so it is the loop that takes its gradient away.
    is_withheld: bool = False
    traits: _Traits | None = None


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

    def is_resting(self) -> bool:
        return not any(each.suspects for each in self._open)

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
        for name, suspect in watch.suspects.items() if watch.updates == _LEAST else ():
            if (p := suspect.parameter()) is not None:
                suspect.traits = _Traits.of(name, p, self.run.weights.lineage(p))
        if watch.updates in (_SOON, _LATER, _AT_LAST):
            self._judge(watch, is_over=False)

    def _add_suspects(self, watch: _Watch, optimizer: Optimizer, step: int) -> None:
        known = self._settled | watch.suspects.keys()
        if new := {n: p for n, p in self.run.weights.of(optimizer).items() if n not in known}:
            handles = handles_in(optimizer)
            watch.suspects |= {name: _Suspect(handles[id(p)], step) for name, p in new.items()}
            watch.updates, watch.source = 0, self.context.source()
            others = (each for each in self._open if each.suspects and each is not watch)
            self._open = [*others, watch][-16:]

    def _note_withheld(self, watch: _Watch, having: dict[str, int], all_: list[Tensor]) -> None:
        """A hook may mask a gradient, and one that has been written more than others was zeroed."""
        if watch.updates not in (2, _LEAST):
            return
        versions = [0 if p.grad is None else tensor_version(p.grad) for p in all_]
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
        known = [(n, each, each.traits) for n, each in watch.suspects.items() if each.traits]
        matrices = [each for _, each, traits in known if each.zeros and not traits.is_vector]
        is_deadlock = len(matrices) > 1 and all(each.is_blank for each in matrices)
        learning = set(map(owner_of, self._settled)) - {""} if known else set()
        groups: dict[tuple[bool, Cut | None, bool | None, bool], list[str]] = {}
        for name, each, traits in known:
            is_zero = each.zeros > 0
            cut = None if is_zero else each.cut
            is_plain = is_deadlock if is_zero else cut is not None and cut.reason == "checkpoint"
            needed = _SOON if is_plain else _LATER if cut else _AT_LAST
            if each.zeros + each.without < (_LEAST if is_over else needed - _UNDER_WAY):
                continue
            # A bias cancels out of a softmax, a batch norm or a difference of two scores.
            cancels = is_zero and traits.is_vector and owner_of(name) in learning
            if each.is_withheld or cancels or traits.key in self.run.explained:
                self._settle(watch, name)
            else:
                meant = not is_plain and traits.may_rest(cut, is_zero, len(watch.patterns) > 1)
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
        whose = "this rank's" if first.traits and first.traits.is_shard else "the"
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


def _is_from_library(module: nn.Module) -> bool:
    """An installed model has parts, such as a pooler, that only some of its tasks use."""
    home = type(module).__module__
    path = getattr(sys.modules.get(home), "__file__", None) or ""
    return not home.startswith("torch.") and ("site-packages" in path or "dist-packages" in path)
