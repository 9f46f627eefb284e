"""Reads a loss's autograd graph, which costs no op and so cannot change training."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from torch import Tensor

from opwatch.plugin import LossGraph

#: The ops that pass values on as they are, by their `stem`.
RESHAPES = frozenset(
    {"alias", "asstrided", "cat", "clone", "expand", "index", "indexselect", "maskedselect"}
    | {"permute", "reshapealias", "select", "slice", "split", "splitwithsizes", "squeeze", "stack"}
    | {"t", "tocopy", "transpose", "unbind", "unsafeview", "unsqueeze", "view"}
)
#: What models do to a weight before they use it, as in `normalize(w)` or `scale.exp()`.
_PREPARATIONS = frozenset(
    {"abs", "clamp", "clampmin", "div", "exp", "neg", "sigmoid", "softmax", "softplus"}
)
_SUFFIX = re.compile(r"(backward\d*|forward)$")


@cache
def stem(name: str) -> str:
    """The same for an op and its node: `aten._log_softmax` and `LogSoftmaxBackward0`."""
    return _SUFFIX.sub("", name.rpartition(".")[2].replace("_", "").lower())


def is_compiled(node: Any) -> bool:
    return bool(node.name() == "CompiledFunctionBackward")


def inputs_of(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def leaves_of(graph: LossGraph) -> Iterator[Tensor]:
    return (node.variable for node in graph.nodes() if hasattr(node, "variable"))


def has_terms_for(graph: LossGraph, rows: int) -> bool:
    """Whether what the loss reduces can have an entry for each of so many rows, or is hidden."""
    pending, seen = [each.grad_fn for each in graph.losses], set()
    while pending:
        if (node := pending.pop()) is None or node in seen or hasattr(node, "variable"):
            continue
        seen.add(node)
        if (shape := graph.shape(node)) is None or (not shape and is_compiled(node)):
            return True
        if not shape:
            pending += inputs_of(node)
        elif math.prod(shape) % rows == 0:
            return True
    return False


def after_trained(graph: LossGraph, trained: Collection[int]) -> set[int] | None:
    """The ids of the leaves that meet values which a `trained` leaf has gone into.

    None if compiled code or a reentrant checkpoint hides that.
    """
    nodes = list(graph.nodes())
    if any(is_compiled(node) or stem(node.name()) == "checkpointfunction" for node in nodes):
        return None
    users: dict[Any, list[Any]] = {}
    for node in nodes:
        for parent in inputs_of(node):
            users.setdefault(parent, []).append(node)
    leaves = [node for node in nodes if hasattr(node, "variable")]
    pending = [node for node in leaves if id(node.variable) in trained]
    depends = set(pending)
    while pending:
        new = [user for user in users.get(pending.pop(), ()) if user not in depends]
        depends.update(new)
        pending += new

    def passes_on(node: Any) -> bool:
        takes_data = len(inputs_of(node)) < len(node.next_functions)
        name = stem(node.name())
        return name in RESHAPES or (name in _PREPARATIONS and not takes_data)

    def meets(node: Any) -> bool:
        return any(u in depends or (passes_on(u) and meets(u)) for u in users.get(node, ()))

    return {id(node.variable) for node in leaves if meets(node)}
