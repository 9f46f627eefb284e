"""The model calls of one pass, recorded so that the monitor can make them again."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.calls import Arguments
from opwatch.bus.source import find_site
from opwatch.tensors.rng import Generator, RandomState
from opwatch.tensors.tree import map_tensors, tensors_in

MAX_CALLS = 256
_MAX_NODES_TO_LOSS = 64


class RootCall:
    """An outermost call of a watched module, or of a `function` that stands for it."""

    def __init__(
        self,
        module: nn.Module,
        arguments: Arguments,
        generators: Sequence[Generator],
        function: Callable[..., Any] | None = None,
    ) -> None:
        self.module, self.function = weakref.ref(module), function
        self.site = find_site(sys._getframe(1), None) if function is None else None
        self.training = module.training
        self.grad_enabled = _torch.builds_graph()
        self.autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        }
        self.random_before = RandomState.now(generators)
        self.random_after: RandomState | None = None
        self.gradients: dict[str, Tensor] = {}  # of its scalar outputs, by key
        self.scalar_nodes: list[Any] = []
        self._generators = generators
        self._versions: list[tuple[Tensor, int]] = []
        self._computed = False
        kept = map_tensors(arguments, self._keep, copy=True)
        #: None if they came out of another graph, whose activations we must not keep alive.
        self.arguments: Arguments | None = None if self._computed else kept
        if self._computed:
            self._versions.clear()

    def _keep(self, key: str, tensor: Tensor) -> Tensor:
        self._computed |= tensor.grad_fn is not None or _torch.is_transformed(tensor)
        self._versions.append((tensor, _torch.version(tensor)))
        return tensor

    def returned(self, output: Any) -> None:
        self.random_after = RandomState.now(self._generators)
        for key, tensor in tensors_in(output):
            if tensor.grad_fn is not None and not tensor.dim():
                self.scalar_nodes.append(tensor.grad_fn)
                tensor.register_hook(_recorder(self.gradients, key))

    @property
    def overwritten(self) -> bool:
        return any(_torch.version(tensor) != version for tensor, version in self._versions)

    def release_inputs(self) -> None:
        self.arguments, self._versions = None, []


def _recorder(gradients: dict[str, Tensor], key: str) -> Any:
    def record(gradient: Tensor | None) -> None:
        if gradient is not None:
            gradients[key] = gradient.detach()

    return _torch.not_compiled_itself(record)


class Recording:
    """Holds parts of the autograd graph only until `release_graph`."""

    def __init__(self) -> None:
        self.calls: list[RootCall] = []
        #: The gradient of the loss reaches the models through their scalar outputs alone.
        self.holds_loss = False
        #: The inputs were let go, so that memory does not grow with accumulation.
        self.released = False

    def add(self, call: RootCall) -> None:
        if len(self.calls) < MAX_CALLS:
            self.calls.append(call)

    def discard(self, call: RootCall) -> None:
        """A call that raised has no part in the loss."""
        self.calls = [each for each in self.calls if each is not call]

    def replace_calls(self, call: RootCall) -> None:
        """`call` made all the calls so far, and computed the loss from them."""
        self.release_graph()
        self.calls = [call]

    def reach_loss(self, roots: Sequence[Tensor]) -> None:
        nodes = [node for call in self.calls for node in call.scalar_nodes]
        self.holds_loss = bool(nodes) and _all_lead_to(roots, nodes)
        self.release_graph()

    def release_graph(self) -> None:
        for call in self.calls:
            call.scalar_nodes.clear()

    def inputs(self) -> list[Tensor]:
        return [tensor for call in self.calls for _, tensor in tensors_in(call.arguments)]

    def release_inputs(self) -> None:
        self.released = True
        for call in self.calls:
            call.release_inputs()


def _all_lead_to(roots: Sequence[Tensor], scalars: list[Any]) -> bool:
    """Whether the gradient of `roots` reaches the model through `scalars` alone."""
    pending = [root.grad_fn for root in roots]
    for _ in range(_MAX_NODES_TO_LOSS):
        if not pending:
            return True
        node = pending.pop()
        if not any(node is scalar for scalar in scalars):
            if node is None or not node.next_functions:
                return False
            pending += [parent for parent, _ in node.next_functions if parent is not None]
    return False
