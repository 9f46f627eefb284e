"""Ways to know a tensor again that neither keep it alive nor hold a weak reference to it.

`to()` and `load_state_dict()` swap sharded parameters and their gradients, and `swap_tensors`
refuses a tensor that has a weak reference. The monitor lifts that rule only until it leaves.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

#: Gives a parameter, or None if it has left its place.
Handle = Callable[[], Tensor | None]


def handles_in(optimizer: Optimizer) -> dict[int, Handle]:
    """By the id of each of its parameters."""
    ref = weakref.ref(optimizer)

    def handle(group: int, at: int, key: int) -> Handle:
        def find() -> Tensor | None:
            groups = [] if (owner := ref()) is None else owner.param_groups
            there = groups[group]["params"] if group < len(groups) else ()
            return there[at] if at < len(there) and id(there[at]) == key else None

        return find

    return {
        id(p): handle(number, at, id(p))
        for number, group in enumerate(optimizer.param_groups)
        for at, p in enumerate(group["params"])
    }


def handle_on(module: nn.Module, parameter: Tensor) -> Handle:
    name = next((n for n, p in module.named_parameters(recurse=False) if p is parameter), "")
    ref = weakref.ref(module)
    return lambda: getattr(ref(), name, None)


class Identity:
    """A new tensor often gets the id of a freed one, so the memory must be the same too."""

    __slots__ = ("_key", "_memory")

    def __init__(self, tensor: Tensor) -> None:
        self._key, self._memory = id(tensor), weakref.ref(_memory_of(tensor))

    def is_of(self, tensor: Tensor | None) -> bool:
        return id(tensor) == self._key and self._memory() is _memory_of(tensor)


def _memory_of(tensor: Any) -> object:
    if hasattr(tensor, "__tensor_flatten__"):  # such as a DTensor
        return getattr(tensor, tensor.__tensor_flatten__()[0][0])
    try:
        return tensor.untyped_storage() if tensor.layout is torch.strided else tensor
    except NotImplementedError:  # inside a transform of torch.func
        return tensor
