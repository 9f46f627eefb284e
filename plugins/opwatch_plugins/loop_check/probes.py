"""Small summaries of tensors, which are made on their device and reach the host without a wait."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from opwatch import OpwatchError
from opwatch.plugin import Readout, plain_tensor

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NOTHING = torch.empty(0, device="cpu")


def values_of(tensor: Tensor | None) -> Tensor:
    """This rank's values, or an empty tensor if they cannot be read without a wait."""
    if tensor is None or tensor.layout is not torch.strided or tensor.is_nested:
        return _NOTHING
    try:
        values = plain_tensor(tensor).detach()
        # A sharding engine frees a parameter's memory, and leaves its shape.
        return values if values.numel() and values.untyped_storage().nbytes() else _NOTHING
    except (OpwatchError, NotImplementedError):  # inside torch.func.grad no result has storage
        return _NOTHING


def size_of(parameter: Tensor) -> int:
    """Of the whole parameter, though this rank may have only a shard."""
    return math.prod(getattr(parameter, "whole_shape", parameter.shape))


def is_shard(parameter: Tensor) -> bool:
    return values_of(parameter).numel() < size_of(parameter)


def sample_of(tensor: Tensor | None, count: int = 64) -> Tensor:
    """A view of evenly spaced values, at the same places for any tensor of that shape."""
    flat = values_of(tensor).reshape(-1)
    stride = max(len(flat) // count - 1, 0) | 1  # an even one would stay in few columns
    return flat[: stride * count : stride]


def checksum_of(tensor: Tensor | None) -> Tensor:
    """The sum of its bits, which does not depend on the order in which a kernel adds."""
    values = values_of(tensor)
    bits = _BITS[values.element_size()]
    return values.view(bits).sum(dtype=bits) if values.numel() else _NOTHING


class Copies:
    """Small tensors as they are now, on their way to the host in one copy for each dtype."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
        for at, tensor in enumerate(tensors):
            groups[tensor.device, tensor.dtype][at] = tensor.detach().reshape(-1)
        self._parts = [
            (
                {at: len(each) for at, each in group.items()},
                Readout.of(torch.cat([*group.values()])),
            )
            for group in groups.values()
        ]

    def ready(self) -> bool:
        return all(readout.ready() for _, readout in self._parts)

    def wait(self) -> list[Tensor]:
        """Each as a vector, in the order in which they were given."""
        found: dict[int, Tensor] = {}
        for sizes, readout in self._parts:
            found.update(zip(sizes, readout.wait().split([*sizes.values()]), strict=True))
        return [found[at] for at in range(len(found))]
