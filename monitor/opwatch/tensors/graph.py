"""Walks an autograd graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_of(roots: Iterable[Tensor]) -> Iterator[Any]:
    """Each node that a backward from `roots` would run, once."""
    pending = [root.grad_fn for root in roots]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def leaves_of(roots: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that a backward from `roots` would give a gradient."""
    return [node.variable for node in nodes_of(roots) if hasattr(node, "variable")]
