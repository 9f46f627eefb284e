"""Copies of the buffers, to go back to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.discovery.index import Slot
from opwatch.discovery.models import Models
from opwatch.gpu.budget import Budget
from opwatch.scan.overwrite import overwriter
from opwatch.scan.table import TensorTable

_form = attrgetter("shape", "dtype", "device")


class BufferSnapshot:
    """Reuses its memory from one `take` to the next."""

    def __init__(self, models: Models, budget: Budget) -> None:
        self._models, self._budget = models, budget
        self._generation = -1
        self._slots: list[Slot] = []
        self._copies: list[Tensor | None] = []
        self._signature: list[Any] = []
        self._groups: list[tuple[list[Tensor], list[int]]] = []
        self._listed: list[Slot] | None = None  # the models' own list, while it stays the same
        self._tensors: list[Any] = []
        self._plain: list[Tensor] = []
        self._forms: list[Any] = []
        self._table = TensorTable(floats=False)

    @torch.no_grad()
    def take(self) -> None:
        listed = self._models.buffer_slots()
        if listed is not self._listed or list(map(_form, self._plain)) != self._forms:
            self._listed, self._tensors = listed, [tensor for _, _, tensor in listed]
            self._plain = list(filter(_is_plain, self._tensors))
            self._forms = list(map(_form, self._plain))
            signature = [_form(t) if _is_plain(t) else None for t in self._tensors]
            if signature != self._signature:
                self._allocate(signature)
        self._slots, self._generation = listed.copy(), self._models.generation
        del self._copies[len(listed) :]
        for copies, positions in self._groups:
            _torch.copy_all(copies, [self._tensors[at] for at in positions])
        for at in range(len(listed)) if len(self._plain) < len(listed) else ():
            if self._signature[at] is None:
                self._copies[at] = _clone(self._tensors[at])

    def restorer(self, device: torch.device) -> Callable[[Tensor], None] | None:
        """What restores the buffers if a flag on `device` is set, without the host.

        None if the step has replaced or resized one, or one is of a form that needs the host.
        """
        slots, plain = self._models.buffer_slots(), self._plain
        same = slots is self._listed or (
            len(slots) == len(self._slots)
            and all(a[2] is b[2] for a, b in zip(slots, self._slots, strict=True))
        )
        if (
            not same
            or len(self._slots) > len(self._tensors)
            or list(map(_form, plain)) != self._forms
        ):
            return None
        copies = [copy for copy in self._copies if copy is not None]
        fits = all(form[2] == device for form in self._forms) and len(copies) == len(plain)
        if not (fits and all(map(Tensor.is_contiguous, plain))):
            return None
        return overwriter(self._table, plain, copies)

    def add(self, slot: Slot, copy: Tensor) -> None:
        """Add what has turned out to be a buffer, with the values that it had at `take`."""
        self._slots.append(slot)
        self._copies.append(copy)

    def extend(self) -> None:
        """Add the buffers of a model that was not known at `take`."""
        if self._generation == self._models.generation:
            return
        known = {(id(table), name) for table, name, _ in self._slots}
        for table, name, tensor in self._models.buffer_slots():
            if (id(table), name) not in known:
                self._slots.append((table, name, tensor))
                self._copies.append(_clone(tensor))
        self._generation = self._models.generation

    @torch.no_grad()
    def restore(self) -> None:
        for (table, name, tensor), saved in zip(self._slots, self._copies, strict=True):
            table[name] = tensor  # forward may have put another in its place
            if tensor is None or saved is None or tensor.is_inference():
                continue
            if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
                with _torch.outside_inference():
                    tensor.data = saved.clone()
            elif tensor.layout != torch.strided:
                tensor.copy_(saved)
            elif 0 not in _spread(tensor):
                tensor.data.copy_(saved)  # keeps the version, for graphs that saved the buffer

    def _allocate(self, signature: list[Any]) -> None:
        self._signature, self._copies, self._groups = signature, [], []
        groups: dict[Any, tuple[list[Tensor], list[int]]] = defaultdict(lambda: ([], []))
        for at, kind in enumerate(signature):
            copy = None
            if kind is not None:
                copy = self._budget.empty(*kind, "a copy of the buffers")  # type: ignore[call-arg]
                groups[kind[1:]][0].append(copy)  # one kernel copies those of a dtype and device
                groups[kind[1:]][1].append(at)
            self._copies.append(copy)
        self._groups = list(groups.values())


def _is_plain(tensor: Tensor | None) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor is not None
        and tensor.layout is torch.strided
        and not tensor.is_quantized
    )


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None or torch.nn.parameter.is_lazy(tensor) else tensor.detach().clone()


def _spread(tensor: Tensor) -> list[int]:
    """The strides that matter. An expanded buffer has a zero among them, and cannot be written."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
