"""Copies of the buffers, to go back to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.discovery.index import Slot
from opwatch.discovery.models import Models
from opwatch.gpu.budget import Budget
from opwatch.scan.overwrite import overwrite_if, save
from opwatch.scan.table import TablePlan, TensorTable, is_compiled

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
        # What the last `take` found. All of it holds while the models' list and the marks do.
        self._listed: list[Slot] | None = None
        self._plain: list[Tensor] = []
        self._marks: Any = None
        self._pairs: list[tuple[list[Tensor], list[Tensor]]] = []  # copies, and their buffers
        self._spares: list[Tensor] = []  # the copies of the plain ones
        self._devices: set[torch.device] | None = None  # None unless a table can hold them all
        self._plan: TablePlan | None = None

    def take(self) -> None:
        listed = self._models.buffer_slots()
        if not (is_settled := self._is_unchanged(listed)):
            self._list(listed)
        self._slots, self._generation = listed.copy(), self._models.generation
        del self._copies[len(listed) :]
        # Buffers that change their place at every step would need a new table each time.
        if is_settled and self._devices and all(map(is_compiled, self._devices)):
            save(self._planned(), self._spares)
        elif self._pairs:
            with torch.no_grad():
                for copies, buffers in self._pairs:
                    _torch.copy_all(copies, buffers)
        for at in range(len(listed)) if len(self._plain) < len(listed) else ():
            if self._signature[at] is None:
                self._copies[at] = _clone(listed[at][2])

    def restorer(self, device: torch.device) -> Callable[[Tensor], None] | None:
        """What restores the buffers if a flag on `device` is set, without the host.

        None if the step has replaced or resized one, or one is of a form that needs the host.
        """
        if self._devices is None or not self._devices <= {device}:
            return None
        has_others = sum(copy is not None for copy in self._copies) > len(self._plain)
        if has_others or not self._is_unchanged(self._models.buffer_slots()):
            return None
        return partial(overwrite_if, targets=self._planned(), spares=self._spares)

    def _planned(self) -> TablePlan:
        if self._plan is None:
            spares = list(map(Tensor.data_ptr, self._spares))
            self._plan = TensorTable(floats=False).plan(self._plain, spares=spares)
        return self._plan

    def _is_unchanged(self, listed: list[Slot]) -> bool:
        before = self._listed
        same = listed is before or (
            before is not None
            and len(listed) == len(before)
            and all(a[2] is b[2] for a, b in zip(listed, before, strict=True))
        )
        return same and _marks(self._plain) == self._marks

    def _list(self, listed: list[Slot]) -> None:
        tensors: list[Any] = [tensor for _, _, tensor in listed]
        signature = [_form(t) if _is_plain(t) else None for t in tensors]
        if signature != self._signature:
            self._allocate(signature)
        self._listed, self._plain, self._plan = listed, list(filter(_is_plain, tensors)), None
        self._marks = _marks(self._plain)
        self._pairs = [(copies, [tensors[at] for at in own]) for copies, own in self._groups]
        kept = zip(self._copies, signature, strict=False)
        self._spares = [copy for copy, form in kept if form is not None and copy is not None]
        is_dense = all(each.is_contiguous() for each in self._plain)
        self._devices = {each.device for each in self._plain} if is_dense else None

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
            # FSDP1 casts the buffers for good in its first forward pass.
            is_cast = tensor.dtype != saved.dtype and not self._models.engines
            if tensor.shape != saved.shape or is_cast:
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


def _marks(tensors: list[Tensor]) -> Any:
    """They change when a tensor is given other memory, through `.data` or by resizing."""
    return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.numel, tensors))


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
