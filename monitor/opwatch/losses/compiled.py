"""Has compiled graphs also return the terms of their losses.

Each graph that Dynamo captures gets further outputs before its backend sees it. They need no guard
and no call of Python, so the graph is neither broken nor compiled more often.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from opwatch import _torch
from opwatch.losses.terms import CLASS_WEIGHTS, KEPT_WHOLE, Term, Weighted

_KEY = "opwatch_terms"
_CATEGORICAL = {
    F.cross_entropy,
    F.nll_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.soft_margin_loss,
    F.multi_margin_loss,
    F.multilabel_soft_margin_loss,
}
#: These have one axis fewer than their input.
_BY_ROW = {
    F.cross_entropy,
    F.nll_loss,
    F.multi_margin_loss,
    F.multilabel_soft_margin_loss,
    F.cosine_embedding_loss,
    F.triplet_margin_loss,
}
_LOSSES = _CATEGORICAL | {
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.kl_div,
    F.poisson_nll_loss,
    F.gaussian_nll_loss,
    F.cosine_embedding_loss,
    F.hinge_embedding_loss,
    F.margin_ranking_loss,
    F.triplet_margin_loss,
}
_UNCHANGED = {"to", "float", "double", "type_as", "clone", "contiguous", "squeeze", "mean", "sum"}
_MAX_TERMS, _UPSTREAM = 8, 8


class _Planned(NamedTuple):
    """A term of the graph's output number `output`."""

    output: int
    op: str
    elements: Node
    counted: Node | None
    heaviest: Node | None
    origin: tuple[int, ...] | None
    is_mean: bool
    is_categorical: bool
    factor: float
    is_divided: bool

    @property
    def nodes(self) -> tuple[Node | None, ...]:
        return self.elements, self.counted, self.heaviest


def terms_at(node: Any, slot: int) -> list[Weighted] | None:
    """Those of a compiled graph's output. They live as long as its autograd node."""
    return node.metadata.get((_KEY, slot))  # type: ignore[no-any-return]


def with_terms(module: GraphModule, compile_graph: Callable[[], Any]) -> Any:
    if _KEY not in module.meta:  # Dynamo may compile one graph again for a special shape
        module.meta[_KEY] = _add_outputs(module)
    count, planned = module.meta[_KEY]
    run = compile_graph()
    if not planned:
        return run
    # The nodes would keep the whole graph alive.
    plans = [
        (p._replace(elements=None, counted=None, heaviest=None), [n is not None for n in p.nodes])
        for p in planned
    ]

    def run_with_terms(*args: Any, **kwargs: Any) -> Any:
        outputs = run(*args, **kwargs)
        extra = iter(outputs[count:])
        for plan, are_given in plans:
            elements = next(extra)
            counted, heaviest = (next(extra) if each else None for each in are_given[1:])
            loss = outputs[plan.output]
            if loss.grad_fn is not None:
                term = Term.of(plan.op, elements, counted, plan.is_mean, plan.is_categorical)
                term = replace(term, heaviest=heaviest).unflattened(plan.origin)
                weighted = Weighted(term, plan.factor, plan.is_divided)
                loss.grad_fn.metadata.setdefault((_KEY, loss.output_nr), []).append(weighted)
        return outputs[:count]

    return run_with_terms


def _add_outputs(module: GraphModule) -> tuple[int, list[_Planned]]:
    graph = module.graph
    before = set(graph.nodes)
    try:
        output = graph.output_node()
        given: Any = output.args[0]
        planned = [each for at, node in enumerate(given) for each in _plan_output(node, at)]
    except Exception:
        # No guard of a plugin reaches into the compiler, and the run must live. The plugins
        # then see a loss without terms, and say so.
        for node in [each for each in reversed(graph.nodes) if each not in before]:
            graph.erase_node(node)
        return 0, []
    if planned:
        extra = [n for each in planned for n in each.nodes if n is not None]
        output.args = (type(given)([*given, *extra]),)
        module.recompile()
    return len(given), planned


def _plan_output(node: Node, at: int) -> Iterator[_Planned]:
    found = list(_reductions(node, 1.0, False, 0)) if _is_loss(node) else []
    if any(is_scaled for _, _, is_scaled in found):  # so their weights are not known
        found = sorted(found, key=lambda each: each[0].target not in _LOSSES)[:1]
    for reduction, factor, is_scaled in found[:_MAX_TERMS]:
        yield from _plan(reduction, at, factor, is_scaled)


def _example(node: Any) -> Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) and _torch.is_plain_in_graph(value) else None


def _is_loss(node: Any) -> bool:
    value = _example(node)
    return value is not None and value.requires_grad and not value.dim()


def _name(node: Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if node.target in (operator.iadd, operator.isub, operator.imul, operator.itruediv):
        name = name[1:]
    return name.rstrip("_") if node.op in ("call_function", "call_method") else ""


def _reductions(
    node: Node, factor: float, is_scaled: bool, depth: int
) -> Iterator[tuple[Node, float, bool]]:
    """Each with its constant factor, and whether a tensor scales it too."""
    name, operands = _name(node), node.args
    first = _example(operands[0]) if operands else None
    if node.target in _LOSSES or (name in ("mean", "sum") and first is not None and first.dim()):
        yield node, factor, is_scaled
        return
    for at, operand in enumerate(operands[:2] if depth < 16 else ()):
        if not _is_loss(operand):
            continue
        assert isinstance(operand, Node)
        other = operands[1 - at] if len(operands) > 1 else None
        if name == "neg" or (name == "sub" and at):
            yield from _reductions(operand, -factor, is_scaled, depth + 1)
        elif name in ("add", "sub") or (name in _UNCHANGED and not at):
            yield from _reductions(operand, factor, is_scaled, depth + 1)
        elif name == "mul" or (name in ("truediv", "div") and not at):
            if isinstance(other, int | float) and other:
                scaled = factor * other if name == "mul" else factor / other
                yield from _reductions(operand, scaled, is_scaled, depth + 1)
            else:
                yield from _reductions(operand, factor, True, depth + 1)


def _plan(node: Node, output: int, factor: float, is_scaled: bool) -> list[_Planned]:
    graph, name, counted, heaviest = node.graph, _name(node), None, None
    function: Any = node.target
    with graph.inserting_before(node.next):
        if function in _LOSSES:
            bound = inspect.signature(function).bind(*node.args, **node.kwargs)
            bound.apply_defaults()
            given = dict(bound.arguments)
            is_mean, target = given["reduction"] != "sum", _example(given.get("target"))
            if given.get("size_average") is not None or given.get("reduce") is not None:
                return []
            elements = graph.call_function(function, (), given | {"reduction": "none"})
            if "ignore_index" in given and target is not None and not target.is_floating_point():
                counted = graph.call_function(torch.ne, (given["target"], given["ignore_index"]))
            if weights := next(filter(None, map(given.get, CLASS_WEIGHTS)), None):
                detached = graph.call_function(torch.detach, (weights,))
                heaviest = graph.call_function(torch.max, (detached,))
            source = next(iter(given.values()))
        else:
            source = elements = node.args[0]  # type: ignore[assignment]
            is_mean = name == "mean"
            if not _is_about_samples(source):
                return []
        elements = _compact(elements, None if function in _BY_ROW else _example(source))
    origin = _origin(source)
    flags = is_mean, function in _CATEGORICAL
    return [_Planned(output, name, elements, counted, heaviest, origin, *flags, factor, is_scaled)]


def _compact(elements: Node, like: Tensor | None) -> Node:
    """The same shape and sums, without the memory of a tensor as large as images or logits.

    It uses PyTorch's functions, since methods or one of ours keep a graph out of its caches.
    """
    graph = elements.graph
    detached = graph.call_function(torch.detach, (elements,))
    rank = 0 if like is None else like.dim()
    is_wide = like is not None and rank == 2 and _torch.size_hint(like.numel()) > KEPT_WHOLE
    if not (axes := tuple(range(1 if is_wide else 2, rank))):
        return graph.call_function(torch.clone, (detached,))
    means = graph.call_function(torch.mean, (detached, axes, True), {"dtype": torch.float32})
    both = graph.call_function(torch.broadcast_tensors, (means, detached))
    return graph.call_function(operator.getitem, (both, 0))


def _upstream(node: Any) -> Iterator[Node]:
    for _ in range(_UPSTREAM):
        if not isinstance(node, Node) or _name(node) in ("linear", "addmm", "matmul"):
            yield from [node] if isinstance(node, Node) else []
            return
        yield node
        examples = ((each, _example(each)) for each in node.all_input_nodes)
        node = next(
            (each for each, value in examples if value is not None and value.requires_grad), None
        )


def _is_about_samples(source: Any) -> bool:
    """Neither a penalty on a weight, nor made of a mean over the samples."""
    for node in _upstream(source):
        if isinstance(_example(node), torch.nn.Parameter):
            return False
        axes = node.kwargs.get("dim", node.args[1] if len(node.args) > 1 else None)
        if _name(node) in ("mean", "sum") and 0 in (
            axes if isinstance(axes, tuple | list) else [axes]
        ):
            return False
    return True


def _origin(source: Any) -> tuple[int, ...] | None:
    for node in _upstream(source):
        if (value := _example(node)) is not None and value.dim() > 2:
            is_static = all(type(size) is int for size in value.shape)
            return tuple(value.shape) if is_static else None
    return None
