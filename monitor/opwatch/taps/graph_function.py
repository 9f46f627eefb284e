"""Lets a module of a plugin's own run Python from inside a compiled graph."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.taps import graph_ops
from opwatch.taps.graph_ops import Gradient, Receiver


class GraphFunction(Receiver):
    """Call it in place of `function`, which `torch.compile` then takes for one op.

    The arguments are those of a transform [inside compiled code](plugins.md#inside-compiled-code).
    It needs no monitor.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], gradient: Gradient) -> None:
        super().__init__()
        self.handle = self.new_handle()
        self._function, self._gradient = function, gradient
        self._uncompiled = _torch.never_compiled(function)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self._function, self._gradient)  # A copy has a handle of its own.

    def __call__(self, tensor: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and _torch.is_traced_to_run() and _fits(tensor):
            return graph_ops.replace(self.handle, "", tensor, self._gradient)
        return self._uncompiled(tensor)

    def replace(self, note: str, tensor: Tensor) -> Tensor:
        return self._function(tensor)


def _fits(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and _allows_effects()


@_torch.run_while_tracing
def _allows_effects() -> bool:
    return _torch.allow_effects() is None
