"""Finds the terms of a loss: it hears each reduction, and then follows the autograd graph to them.

So a term is what the loop differentiates, wherever it was computed, and never a mere metric.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.bus.listener import OpListener
from opwatch.losses import compiled
from opwatch.losses.terms import CLASS_WEIGHTS, Term, Weighted

_CATEGORICAL = (
    "nll_loss_forward",
    "nll_loss2d_forward",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "soft_margin_loss",
    "multi_margin_loss",
    "multilabel_margin_loss_forward",
)
#: PyTorch's other loss functions end in one of these, or in a mean or a sum.
_LOSSES = (*_CATEGORICAL, "mse_loss", "smooth_l1_loss", "huber_loss")
_NONE, _MEAN = 0, 1  # values of `reduction`
_ALONG_AXES = ("MeanBackward1", "SumBackward1")
_MAX_HEARD, _MAX_NODES, _UPSTREAM = 512, 128, 8
_MAX_BYTES = 32 << 20
_PATIENCE = 8  # steps in which a reduction is of no use, before it is no longer kept


class Found(NamedTuple):
    weighted: Weighted
    #: The autograd node that differentiates it, and which of that node's gradients is its own.
    node: Any
    slot: int


class Reductions:
    """Keeps the terms of one step's reductions, by the number of their autograd node."""

    def __init__(self, guarded: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
        self._whole = OpListener((*_LOSSES, "mean", "sum"), guarded(self._hear))
        # Norm layers and biases use these too, so they are heard only while a loss needs them.
        self._along_axes = OpListener(("mean.dim", "sum.dim_IntList"), guarded(self._hear))
        self._needs_axes, self._steps = False, 0
        self._heard: dict[int, Term] = {}
        self._bytes = 0
        self._used: set[tuple[int, ...]] = set()
        self._unused = Counter[tuple[int, ...]]()  # shapes, such as those of a weight penalty

    def start(self) -> None:
        self._whole.start()
        if self._needs_axes or not self._steps:
            self._along_axes.start()
        else:
            self._along_axes.stop()

    def stop(self) -> None:
        self._whole.stop()
        self._along_axes.stop()
        self._heard, self._bytes = {}, 0

    def step_over(self) -> None:
        if len(self._unused) > _MAX_HEARD:
            self._unused.clear()
        self._unused.update({t.shape for t in self._heard.values() if t.is_hand_written})
        for shape in self._used:
            self._unused[shape] = -(1 << 30)
        self._heard, self._bytes, self._used, self._steps = {}, 0, set(), self._steps + 1

    def _hear(self, name: str, given: dict[str, Any], result: Any) -> None:
        first = given["self"]
        if not (torch.is_grad_enabled() and first.is_floating_point()):
            return
        if name not in _LOSSES:
            is_wanted = first.requires_grad and result.numel() == 1 < first.numel()
            if not is_wanted or self._unused[tuple(first.shape)] >= _PATIENCE:
                return
            term = Term.of(name, first, None, name.startswith("mean"))
        elif first.requires_grad or given["target"].requires_grad:
            if given["reduction"] != _NONE:
                result = _torch.aten_overload(name)(**given | {"reduction": _NONE})
            elif "ignore_index" not in given:
                return
            term = _term_of(name, given, result)
        else:
            return
        self._heard[_torch.next_node_number() - 1] = term
        self._bytes += term.values.nbytes
        while len(self._heard) > _MAX_HEARD or self._bytes > _MAX_BYTES:
            oldest = min(self._heard, key=lambda at: (not self._heard[at].is_hand_written, at))
            self._bytes -= self._heard.pop(oldest).values.nbytes

    def terms_of(self, roots: Sequence[Tensor]) -> tuple[list[Found], tuple[Any, int] | None]:
        """Also the first node that adds terms up. What lies above it scales them all alike."""
        found: list[Found] = []
        top, seen = None, set[tuple[Any, int]]()
        pending = deque[Any]((r.grad_fn, r.output_nr, False) for r in roots if r.numel() == 1)
        while pending and len(seen) < _MAX_NODES:
            node, slot, is_divided = pending.popleft()
            if node is None or (node, slot) in seen:
                continue
            seen.add((node, slot))
            if (inside := compiled.terms_at(node, slot)) is not None:
                marked = (replace(w, is_divided=w.is_divided or is_divided) for w in inside)
                found += [Found(each, node, slot) for each in marked]
                continue
            name, term = node.name(), self._heard_at(node)
            self._needs_axes |= name in _ALONG_AXES
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            if term is not None and edges and edges[0][0].name() != "StackBackward0":
                if (weighted := self._placed(term, node)) is not None:
                    found.append(Found(replace(weighted, is_divided=is_divided), node, slot))
                continue
            if term is not None and edges:  # a stack of several losses
                edges = [edge for edge in edges[0][0].next_functions if edge[0] is not None]
            edges = [edge for edge in edges if _is_scalar(*edge)]
            if top is None and len(edges) > 1 and not _torch.is_custom_node(node):
                top = node, slot
            is_divided |= top is not None and name.startswith("Div")
            pending += [(*edge, is_divided) for edge in edges]
        return found, top

    def _heard_at(self, node: Any) -> Term | None:
        """An op that calls a reduction itself has the same number, so the names must fit too."""
        term = self._heard.get(_torch.node_number(node))
        if term is None:
            return None
        stem = term.op.partition(".")[0].removesuffix("_forward").replace("_", "")
        return term if node.name().lower().startswith(f"{stem}backward") else None

    def _placed(self, term: Term, node: Any) -> Weighted | None:
        """None for a term that is not about samples, whatever the length of its first axis."""
        origin, tokens = None, None
        for each, slot in _upstream(node):
            shape = tuple(_torch.output_shape(each, slot) or ())
            if term.is_hand_written and tokens is None:
                is_penalty = hasattr(each, "variable") and shape == term.shape
                if is_penalty or (each.name() in _ALONG_AXES and 0 in _torch.reduced_axes(each)):
                    return None
                if (inner := self._heard_at(each)) is not None and inner.counted is not None:
                    tokens = inner
            if origin is None and len(shape) > 2:
                origin = shape
        self._used.add(term.shape)
        if tokens is not None:
            term = replace(term, is_categorical=True, heaviest=tokens.heaviest)
            tokens = tokens.unflattened(origin)
        return Weighted(term.unflattened(origin), tokens=tokens)


def _is_scalar(node: Any, slot: int) -> bool:
    shape = _torch.output_shape(node, slot)
    return shape is not None and shape.numel() == 1


def _upstream(node: Any) -> Iterator[tuple[Any, int]]:
    """The nodes of the first operands, as far back as the model's last layer."""
    for _ in range(_UPSTREAM):
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        computed = [edge for edge in edges if not hasattr(edge[0], "variable")]
        if not edges or node.name().startswith(("Addmm", "Mm", "Conv", "Embedding", "Compiled")):
            return
        node, slot = (computed or edges)[0]
        yield node, slot


def _term_of(name: str, given: dict[str, Any], result: Any) -> Term:
    elements = result[0] if isinstance(result, tuple) else result
    counted = given["target"] != given["ignore_index"] if "ignore_index" in given else None
    if name == "nll_loss2d_forward" and counted is not None:  # PyTorch adds this axis to sequences
        elements, counted = elements.squeeze(1), counted.squeeze(1)
    term = Term.of(name, elements, counted, given["reduction"] == _MEAN, name in _CATEGORICAL)
    weights = next((given[key] for key in CLASS_WEIGHTS if given.get(key) is not None), None)
    has_weights = weights is not None and weights.numel()
    return replace(term, heaviest=weights.detach().max()) if has_weights else term  # type: ignore[union-attr]
