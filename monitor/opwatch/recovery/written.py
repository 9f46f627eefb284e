"""Finds the frozen parameters that forward passes write, which are buffers in all but name."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.discovery.index import Slot
from opwatch.discovery.models import Models

_MAX_COPIED_BYTES = 32 * 2**20


class FrozenWatch:
    """Made before a forward, and asked after it. That waits for the GPU, so it is done rarely.

    A write through `.data` leaves no mark on a tensor, so the smallest are copied and compared.
    """

    def __init__(self, models: Models) -> None:
        self._models, held = models, models.shards.holds
        frozen = [
            (module, name, tensor)
            for module in models.modules()
            for name, tensor in _torch.own_parameters(module).items()
            if _is_frozen(tensor) and not (models.is_written(module, name) or held(tensor))
        ]
        self._before: list[tuple[nn.Module, str, Tensor, Any, Tensor | None]] = []
        room = _MAX_COPIED_BYTES
        for module, name, tensor in sorted(frozen, key=lambda each: each[2].nbytes):
            room -= tensor.nbytes
            copy = tensor.detach().clone() if room >= 0 else None
            self._before.append((module, name, tensor, _mark(tensor), copy))

    def newly_written(self) -> list[tuple[Slot, Tensor | None]]:
        """Tells the models of each, and returns it with its earlier values if those were copied."""
        found: list[tuple[Slot, Tensor | None]] = []
        for module, name, tensor, mark, copy in self._before:
            table = _torch.own_parameters(module)
            changed = table.get(name) is not tensor or _mark(tensor) != mark
            if changed or (copy is not None and not _has_same_bits(tensor, copy)):
                self._models.note_written(module, name)
                found.append(((table, name, tensor), copy))
        return found


def _is_frozen(tensor: Tensor | None) -> bool:
    plain = type(tensor) is nn.Parameter and tensor.layout is torch.strided and not tensor.is_meta
    return plain and tensor is not None and not tensor.requires_grad and tensor.is_floating_point()


def _mark(tensor: Tensor) -> Any:
    return _torch.tensor_version(tensor), tensor.shape, tensor.dtype


def _has_same_bits(tensor: Tensor, copy: Tensor) -> bool:
    one, other = (each.detach().flatten().contiguous() for each in (tensor, copy))
    return torch.equal(one.view(torch.uint8), other.to(one.device).view(torch.uint8))
