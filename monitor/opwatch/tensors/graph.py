"""Walks an autograd graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Size, Tensor

from opwatch import _torch


class LossGraph:
    """The autograd graph of one `backward()`. Reading it changes nothing, and never waits."""

    def __init__(self, losses: Iterable[Tensor]) -> None:
        #: The tensors that backward starts from.
        self.losses = list(losses)

    def nodes(self) -> Iterator[Any]:
        """Each `torch.autograd.graph.Node` once. Compiled code is one node for each graph."""
        return nodes_of(self.losses)

    def shape(self, node: Any, output: int = 0) -> Size | None:
        """That of an output of the node's forward op. None if it has no plain shape."""
        return _torch.output_shape(node, output)

    def is_checkpointed(self, node: Any) -> bool:
        """Whether an activation checkpoint will compute what the node needs again."""
        return _torch.is_checkpointed(node)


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
