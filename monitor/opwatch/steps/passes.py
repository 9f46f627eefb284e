"""One forward and backward pass, recorded so that the monitor can run it again."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.calls import Arguments
from opwatch.bus.source import find_site
from opwatch.gpu.reading import Reading
from opwatch.tensors.rng import RandomState
from opwatch.tensors.tree import map_tensors, tensors_in

if TYPE_CHECKING:
    from opwatch.batches.batch import Batch

MAX_CALLS = 256
_MAX_NODES_TO_LOSS = 64
_numbers = itertools.count()


class RootCall:
    """An outermost call of a watched module, or of a `function` that stands for it."""

    def __init__(
        self, module: nn.Module, arguments: Arguments, function: Callable[..., Any] | None = None
    ) -> None:
        self.module, self.function = weakref.ref(module), function
        self.site = find_site(sys._getframe(1), None) if function is None else None
        self.training = module.training
        self.grad_enabled = torch.is_grad_enabled() or _torch.in_custom_function()
        self.autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        }
        self.random_before = RandomState.now()
        self.random_after: RandomState | None = None
        self.gradients: dict[str, Tensor] = {}  # of its scalar outputs, by key
        self.scalar_nodes: list[Any] = []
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
        self.random_after = RandomState.now()
        for key, tensor in tensors_in(output):
            if tensor.grad_fn is not None and not tensor.dim():
                self.scalar_nodes.append(tensor.grad_fn)
                tensor.register_hook(_recorder(self.gradients, key))

    @property
    def overwritten(self) -> bool:
        return any(_torch.version(tensor) != version for tensor, version in self._versions)


def _recorder(gradients: dict[str, Tensor], key: str) -> Any:
    def record(gradient: Tensor | None) -> None:
        if gradient is not None:
            gradients[key] = gradient.detach()

    return _torch.not_compiled_itself(record)


class Pass:
    """What happens up to and including one `backward()`."""

    def __init__(self, size: int | None) -> None:
        self.number = next(_numbers)
        self.batch: Batch | None = None
        #: The number of samples; until the model is called, that of the pass before.
        self.size = size
        #: What was given to `backward()`, or its sum if that was no scalar.
        self.loss: Tensor | None = None
        #: GradScaler's scale, where `loss` still includes it.
        self._loss_factor: Tensor | None = None
        #: The loss may be made of scaled gradients, as with a gradient penalty.
        self.loss_follows_scale = False
        #: Those of the tensors given to `backward()` that hold one number.
        self.scalar_losses: list[Tensor] = []
        #: The loop zeroed the gradients of this pass without applying them.
        self.dropped = False
        self.calls: list[RootCall] = []
        self.call_count = 0
        self._model_holds_loss = False
        self._reading: Reading | None = None

    @property
    def arguments(self) -> Arguments | None:
        """Those of the first model call."""
        return self.calls[0].arguments if self.calls else None

    @property
    def grad_enabled(self) -> bool:
        """Whether any model call had gradients on."""
        return any(call.grad_enabled for call in self.calls)

    @property
    def can_rerun(self) -> bool:
        """False if a model's inputs came out of another graph, and so were not kept."""
        return all(call.arguments is not None for call in self.calls)

    @property
    def fields(self) -> dict[str, Any]:
        """Those of the batch, or if it has none the tensors that the model was called with."""
        if self.batch is not None and self.batch.fields:
            return self.batch.fields
        args, kwargs = self.arguments or ((), {})
        return dict(tensors_in(dict(enumerate(args)) | kwargs))

    def unscaled_loss(self) -> Tensor:
        assert self.loss is not None
        return self.loss if self._loss_factor is None else self.loss / self._loss_factor

    def loss_value(self) -> float | None:
        return None if self._reading is None else self._reading.wait()

    def _record(self, module: nn.Module, arguments: Arguments) -> RootCall | None:
        if len(self.calls) == MAX_CALLS:
            return None
        self.calls.append(RootCall(module, arguments))
        return self.calls[-1]

    def _release_graph(self) -> None:
        for call in self.calls:
            call.scalar_nodes.clear()

    def _take_loss(self, roots: Sequence[Tensor], factor: Tensor | None) -> None:
        nodes = [node for call in self.calls for node in call.scalar_nodes]
        self._model_holds_loss = bool(nodes) and _all_lead_to(roots, nodes)
        self._release_graph()
        parts = [part for root in roots if (part := _local(root)) is not None]
        if parts:
            self.scalar_losses = [part for part in parts if part.numel() == 1]
            sums = [part.reshape(()) if part.numel() == 1 else part.sum() for part in parts]
            self.loss = sum((each.to(sums[0].device) for each in sums[1:]), sums[0])
            self._loss_factor = factor
            self._reading = Reading(self.unscaled_loss())


def batch_size(batch: Batch | None, arguments: Arguments | None) -> int | None:
    if batch is not None and batch.size is not None:
        return batch.size
    sized = (t for _, t in tensors_in(arguments) if not t.is_nested and t.dim())
    return next((tensor.shape[0] for tensor in sized), None)


def _local(root: Tensor) -> Tensor | None:
    stored = _torch.stored_values(root)
    return None if stored is None else stored.detach()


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
