"""A layer that each forward pass makes anew."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from opwatch.plugin import LossGraph
from opwatch_plugins.loop_check.graph import RESHAPES, after_trained, inputs_of, stem
from opwatch_plugins.loop_check.handles import Identity
from opwatch_plugins.loop_check.probes import is_shard, sample_of
from opwatch_plugins.loop_check.run import Check, Run

_GRAPHS = 4
_LAYERS = frozenset(("addmm", "mm", "convolution"))


class Remade(Check):
    """Fixed filters, copies and weights that are replaced by hand stay near their last values.

    A random layer in front of all trained ones is an augmentation.
    """

    kinds = ("parameter_not_in_optimizer",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_done = False
        self._last: dict[int, Identity] = {}
        #: For each graph after the first, some values of a weight that the one before did not have.
        self._samples: list[Tensor] = []

    def is_resting(self) -> bool:
        return self._is_done

    def read_graph(self, graph: LossGraph, nodes: list[Any]) -> None:
        if self._is_done:
            return
        weights, self._is_done = self.run.weights, True
        new = [p for p in _layer_weights(nodes) if id(p) not in weights.held]
        last, self._last = self._last, {id(p): Identity(p) for p in new}
        new = [p for p in new if id(p) not in last or not last[id(p)].is_of(p)]
        if not new or not last:
            self._is_done = not new
            return
        if self.context.engine or any(map(is_shard, weights.held.values())):
            return  # the graph has gathered copies of the parameters
        downstream = after_trained(graph, weights.held) or ()
        if not (new := [p for p in new if id(p) in downstream]):
            return
        self._samples.append(sample_of(new[0]).detach().clone())
        self._is_done = len(self._samples) == _GRAPHS
        if self._is_done:
            names = [weights.names[id(p)] for p in new if id(p) in weights.names]
            shapes = [list(p.shape) for p in new][:16]
            self.read_later(
                self._samples, partial(self._judge, names, shapes, self.context.source())
            )

    def _judge(
        self, names: list[str], shapes: list[list[int]], source: str | None, read: list[Tensor]
    ) -> None:
        pairs = pairwise(each.float() for each in read)
        if all(len(a) == len(b) and (a - b).norm() > 0.7 * a.norm() for a, b in pairs):
            self.report(
                "parameter_not_in_optimizer",
                f"a layer with a weight of shape {shapes[0]} is made anew for each forward pass, "
                "so no optimizer holds it and it never learns",
                "Make the layer once, in __init__ and before the optimizer.",
                cause="remade",
                step=self.context.step - self.run.steps,
                parameters=names,
                source=source,
                evidence={"shapes": shapes, "passes": _GRAPHS + 1},
            )


def _layer_weights(nodes: list[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for node in (node for node in nodes if stem(node.name()) in _LAYERS):
        for parent in inputs_of(node):
            while stem(parent.name()) in RESHAPES and (inputs := inputs_of(parent)):
                parent = inputs[0]
            if type(leaf := getattr(parent, "variable", None)) is nn.Parameter and leaf.dim() > 1:
                found.append(leaf)
    return found
