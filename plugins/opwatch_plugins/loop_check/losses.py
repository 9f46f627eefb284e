"""A loss that broadcasts by accident, or that is given probabilities in place of logits.

The autograd graph raises the suspicion. Only then are a step's ops watched, which settle it and
give the line.
"""

from __future__ import annotations

import math
import traceback
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Size, Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opwatch.plugin import LossGraph, Op, Place
from opwatch_plugins.loop_check.graph import RESHAPES, inputs_of, stem
from opwatch_plugins.loop_check.run import Check, Run

#: For each op that expects logits, those whose results it should not be given.
_TAKE_LOGITS = {
    "logsoftmax": ("softmax", "sigmoid"),
    "binarycrossentropywithlogits": ("softmax", "sigmoid"),
    "logsigmoid": ("sigmoid",),
    "sigmoid": ("sigmoid",),
    "softmax": ("softmax",),
    "logsumexp": ("softmax",),
    "nllloss": ("softmax",),  # These two expect their logarithms.
    "nllloss2d": ("softmax",),
}
#: With a constant, these leave a softmax's results as flat as they were. A sigmoid that is
#: multiplied is a way to cap logits.
_ADJUSTMENTS = frozenset(("add", "div", "mul", "clamp", "clampmin", "mean", "nativedropout"))
_ARITHMETIC = frozenset(("add", "sub", "rsub", "mul", "div"))
_PAIR_LOSSES = frozenset(("mseloss", "smoothl1loss", "huberloss"))
_SUMS = frozenset(("mean", "sum", "nansum", "linalgvectornorm", "norm")) | _PAIR_LOSSES
_CLASS_LOSSES = frozenset(("gather", "binarycrossentropy", *_TAKE_LOGITS))
_VIEWS = frozenset(
    ("alias", "clone", "squeeze", "t", "tocopy", "transpose", "unsafeview", "unsqueeze", "view")
)
#: What weighs and adds up the terms of a loss.
_WEIGHINGS = frozenset(("add", "mul", "div", "mean", "sum", "nansum", "where", "maskedfill"))
#: Past these, values are features of the model, or are compared with each other on purpose.
_LAYERS = ("mm", "conv", "norm", "attention", "embedding", "softmax", "logsumexp", "function")


@dataclass(frozen=True)
class _Broadcast:
    place: Place
    shapes: tuple[Size, Size]
    result: Size
    #: One of PyTorch's losses did it; the loop gave an operand its extra axis just for this.
    in_loss_function: bool
    explicit: bool
    both_trained: bool
    #: The sum of all pairs' products or squared differences says nothing about pairs.
    is_pointless: bool


@dataclass(frozen=True)
class _Probabilities:
    place: Place
    #: How many classes a softmax was over.
    classes: int | None
    shape: Size
    #: The op that has taken them for logits, once one has, and whether it is a part of `kl_div`.
    taken_by: Place | None = None
    in_divergence: bool = False

    @property
    def is_picked(self) -> bool:
        """`nll_loss` only picks and negates, so loops also use it to gather probabilities."""
        return self.taken_by is not None and stem(self.taken_by.name).startswith("nllloss")


class Losses(Check):
    kinds = ("loss_broadcast", "double_softmax")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._suspicions: set[object] = set()
        self._step: int | None = None
        self._reset()

    def _reset(self) -> None:
        self._broadcasts, self._probabilities = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._expanded, self._unsqueezed = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._dropout_masks = WeakIdKeyDictionary()
        #: By the id of the place of an op that gave a scalar: that place, and what went into it.
        self._scalars: dict[int, tuple[Place, _Broadcast | _Probabilities]] = {}
        self._found: list[_Broadcast | _Probabilities] = []

    def read_graph(self, graph: LossGraph, nodes: list[Any]) -> None:
        found: set[object] = set()
        if self.run.reporter.wants("double_softmax"):
            found |= {stem(node.name()) for node in nodes if _takes_probabilities(node)}
        if self.run.reporter.wants("loss_broadcast"):
            found |= _squares_near_loss(graph)
        if not found <= self._suspicions:
            self._suspicions |= found
            self._step = self.context.step
            self.run.wanting_ops.add(self)

    def on_op(self, op: Op) -> None:
        if op.phase == "backward":
            # Only now is it known to be a part of the loss, and not a metric beside it.
            if (scalar := self._scalars.pop(id(op.forward), None)) is not None:
                self._found.append(scalar[1])
            return
        if op.phase != "forward" or not op.outputs or op.place.recomputed:
            return
        name, inputs, output = stem(op.name), op.inputs, op.outputs[0]
        if not inputs or output.is_nested or any(each.is_nested for each in inputs):
            return
        if name == "expand" or (name == "tocopy" and inputs[0] in self._expanded):  # autocast's
            self._expanded[output] = self._expanded.get(inputs[0], inputs[0].shape)
        adds_axis = name in ("unsqueeze", "view", "unsafeview") and output.dim() > inputs[0].dim()
        if adds_axis or (name in RESHAPES and inputs[0] in self._unsqueezed):
            self._unsqueezed[output] = None
        if name == "bernoulli":
            self._dropout_masks[output] = None
        broadcast = self._follow_broadcast(op, name, inputs, output)
        probabilities = self._follow_probabilities(op, name, inputs, output)
        for table, mark in (self._broadcasts, broadcast), (self._probabilities, probabilities):
            if mark is None:
                table.pop(output, None)
            elif output.numel() > 1 or (
                output.dim() and isinstance(mark, _Probabilities) and mark.is_picked
            ):
                table[output] = mark
            elif isinstance(mark, _Broadcast) or mark.taken_by is not None:
                self._scalars[id(op.place)] = op.place, mark

    def _follow_broadcast(
        self, op: Op, name: str, inputs: list[Tensor], output: Tensor
    ) -> _Broadcast | None:
        marks = [self._broadcasts.get(each) for each in inputs]
        mark: _Broadcast | None = next((each for each in marks if each is not None), None)
        if mark is None:
            is_binary = len(inputs) == 2 and (name in _ARITHMETIC or name in _PAIR_LOSSES)
            return self._new_broadcast(op, name, *inputs) if is_binary else None
        if not (op.schema.pointwise or name in _SUMS or name in _VIEWS):
            return None
        # Another tensor with an entry for each pair, such as a mask, shows that pairs are meant.
        others = (each for each, own in zip(inputs, marks, strict=True) if own is None)
        if any(math.prod(self._expanded.get(e, e.shape)) >= math.prod(mark.result) for e in others):
            return None
        is_square = (name == "pow" and op.args[1:] == (2,)) or name in _PAIR_LOSSES
        is_square |= name == "mul" and len(inputs) == 2 and inputs[0] is inputs[1]
        if is_square and inputs[0].grad_fn is not None:
            # A hinge or the like before the square makes it a ranking loss.
            is_plain = stem(inputs[0].grad_fn.name()) in (*_ARITHMETIC, "expand")
            return replace(mark, is_pointless=mark.is_pointless or is_plain)
        return mark

    def _new_broadcast(self, op: Op, name: str, *pair: Tensor) -> _Broadcast | None:
        one, other = (self._expanded.get(each, each.shape) for each in pair)
        if len(one) == len(other) or [n for n in one if n != 1] != [n for n in other if n != 1]:
            return None
        result = torch.broadcast_shapes(one, other)
        if math.prod(result) == math.prod(one) or not op.outputs[0].is_floating_point():
            return None
        if type(pair[0]) is Tensor is type(pair[1]) and pair[0].data_ptr() == pair[1].data_ptr():
            return None  # each value against each other one
        is_expanded = any(each in self._expanded for each in pair)
        return _Broadcast(
            op.place,
            (one, other),
            result,
            in_loss_function=is_expanded and _is_inside("_loss"),
            explicit=is_expanded or any(each in self._unsqueezed for each in pair),
            both_trained=all(each.requires_grad for each in pair),
            is_pointless=name == "mul",
        )

    def _follow_probabilities(
        self, op: Op, name: str, inputs: list[Tensor], output: Tensor
    ) -> _Probabilities | None:
        marks = [mark for each in inputs if (mark := self._probabilities.get(each)) is not None]
        if taken := next((each for each in marks if each.taken_by is not None), None):
            if taken.is_picked:
                return taken if name in RESHAPES or name in _WEIGHINGS else None
            goes_on = op.schema.pointwise or name in RESHAPES or name in _SUMS | _CLASS_LOSSES
            return taken if goes_on else None
        first: _Probabilities | None = self._probabilities.get(inputs[0])
        if first is not None and stem(first.place.name) in _TAKE_LOGITS.get(name, ()):
            classes = _classes(op, name)
            is_other_axis = name == "logsoftmax" and inputs[0].shape == first.shape
            if None in (classes, first.classes) or classes == first.classes or is_other_axis:
                return replace(first, taken_by=op.place)
        # `kl_div` has no op of its own. It multiplies its target by its input.
        last: _Probabilities | None = self._probabilities.get(inputs[-1])
        if name == "mul" and last is not None and last.classes and _is_inside("kl_div"):
            return replace(last, taken_by=op.place, in_divergence=True)
        if name in ("softmax", "sigmoid"):
            return _Probabilities(op.place, _classes(op, name), output.shape)
        is_softmax = first is not None and first.classes is not None
        is_alone = all(each in self._dropout_masks for each in inputs[1:])
        is_adjusted = is_softmax and name in _ADJUSTMENTS and is_alone
        return first if name in RESHAPES or is_adjusted else None

    def ops_over(self) -> None:
        found = self._found
        self._reset()
        for each in found:
            if isinstance(each, _Broadcast):
                self._report_broadcast(each)
            else:
                self._report_probabilities(each)

    def _report_broadcast(self, found: _Broadcast) -> None:
        is_sure = found.in_loss_function or (
            not (found.explicit and found.both_trained)
            if found.is_pointless
            else not (found.explicit or found.both_trained)
        )
        if not is_sure and found.explicit and found.both_trained:
            return
        one, other, result = (list(each) for each in (*found.shapes, found.result))
        self.report(
            "loss_broadcast",
            f"the loss broadcasts {one} against {other}, which gives {result}: each sample is "
            "held against every other one",
            "Give both the same shape, with squeeze() or unsqueeze(). If all pairs are meant, "
            "write a[:, None] and b[None, :].",
            cause=found.place.source,
            meant=not is_sure,
            step=self._step,
            module=found.place.module,
            source=found.place.source,
            evidence={"op": found.place.name, "shapes": [one, other], "result": result},
        )

    def _report_probabilities(self, found: _Probabilities) -> None:
        assert found.taken_by is not None
        place, function = found.place, stem(found.place.name)
        where = f" (the module {place.module!r})" if place.module else ""
        expected = "logits"
        advice = f"Give the loss the values from before the {function}, and apply that to predict."
        taker = "kl_div" if found.in_divergence else found.taken_by.name
        if found.is_picked or found.in_divergence:
            expected, advice = "their logarithms", "Use log_softmax in the place of the softmax."
        self.report(
            "double_softmax",
            f"the probabilities of a {function}{where} go into {taker}, which expects {expected}",
            advice,
            cause=(place.module, place.source),
            step=self._step,
            module=place.module,
            source=place.source,
            evidence={
                "first_op": place.name,
                "second_op": found.taken_by.name,
                "second_source": found.taken_by.source,
            },
        )


def _classes(op: Op, name: str) -> int | None:
    if name not in ("softmax", "logsoftmax", "logsumexp") or not op.args[0].dim():
        return None
    axes = op.args[1] if isinstance(op.args[1], list | tuple) else [op.args[1]]
    return math.prod(op.args[0].shape[axis] for axis in axes)


def _is_inside(suffix: str) -> bool:
    """Whether a function of `torch.nn.functional` with such a name is running."""
    return any(
        frame.f_code.co_name.endswith(suffix) and frame.f_globals is vars(torch.nn.functional)
        for frame, _ in traceback.walk_stack(None)
    )


def _takes_probabilities(node: Any) -> bool:
    if stem(node.name()) == "sub":  # as in `kl_div`
        product = node.next_functions[-1][0]
        is_product = product is not None and stem(product.name()) == "mul"
        factor = product.next_functions[-1][0] if is_product else None
        return factor is not None and stem(factor.name()) == "softmax"
    if (makers := _TAKE_LOGITS.get(stem(node.name()))) is None:
        return False
    node = node.next_functions[0][0]
    while node is not None and stem(node.name()) in RESHAPES | _ADJUSTMENTS:
        if stem(node.name()) in _ADJUSTMENTS:
            if len(inputs_of(node)) > 1 or "softmax" not in makers:
                return False
            makers = ("softmax",)
        node = node.next_functions[0][0]
    return node is not None and stem(node.name()) in makers


def _squares_near_loss(graph: LossGraph) -> set[object]:
    """The ops after the last layer that repeat their input as often as one of its axes is long."""
    found: set[object] = set()
    pending, seen = [each.grad_fn for each in graph.losses], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        name = stem(node.name())
        if name in _ARITHMETIC or name == "expand":
            result = graph.shape(node)
            for parent, output in node.next_functions:
                shape = None if parent is None else graph.shape(parent, output)
                size = math.prod(shape or ())
                if shape and result and size > 1 and math.prod(result) // size in set(shape) - {1}:
                    found.add((name, len(shape), len(result)))
        if name in _SUMS or not any(part in name for part in _LAYERS):
            pending += inputs_of(node)
    return found
