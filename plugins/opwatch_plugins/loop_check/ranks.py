"""Lets data-parallel ranks compare notes through the job's store, so that none ever waits."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from opwatch.plugin import Context

_MAX_WAITING = 8
_POLL_S, _LAST_WAIT_S = 0.05, 0.5


def peers_of(context: Context) -> list[int]:
    """The ranks that are taken to be data-parallel with this one, if there are several."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    group: Any = context.data_group
    if group is None and (ddps := context.ddps):
        group = ddps[0].process_group
    if group is None and context.engine:
        group = dist.group.WORLD
    if group is None:
        meshes = (getattr(p, "device_mesh", None) for p in context.named_parameters().values())
        mesh = next((each for each in meshes if each is not None), None)
        # Only `fully_shard` gives its modules this method. Tensor-parallel ranks share their data.
        is_fsdp = any(hasattr(each, "reshard") for _, each in context.named_modules())
        if mesh is None or mesh.ndim > 1 or not is_fsdp:
            return []
        if re.search("cp|sp", str(mesh.mesh_dim_names)):  # they split each sequence
            return []
        group = mesh.get_group()
    ranks = dist.get_process_group_ranks(group)
    return ranks if len(ranks) > 1 else []


class Exchange:
    """The first of `ranks` gets `arrived(number, notes by rank)` once all have sent that number.

    A rank that has left, or whose store has, only means that some notes are never compared.
    """

    def __init__(
        self,
        context: Context,
        ranks: list[int],
        topic: str,
        arrived: Callable[[int, dict[int, Any]], None],
    ) -> None:
        self._context, self._ranks, self._topic, self._arrived = context, ranks, topic, arrived
        self._waiting: list[int] = []
        self._polled = 0.0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def send(self, number: int, note: Any) -> None:
        with suppress(RuntimeError):
            if (store := self._context.store()) is not None:
                store.set(self._key(number, self._context.rank), json.dumps(note))
                if self._context.rank == self._ranks[0]:
                    self._waiting = [*self._waiting[1 - _MAX_WAITING :], number]
                    self.poll(at_once=True)

    def poll(self, at_once: bool = False) -> None:
        if not at_once and time.monotonic() < self._polled + _POLL_S:
            return
        self._polled = time.monotonic()
        while self._waiting and (notes := self._take(self._waiting[0])) is not None:
            self._arrived(self._waiting.pop(0), notes)

    def finish(self) -> None:
        deadline = time.monotonic() + _LAST_WAIT_S
        self.poll(at_once=True)
        while self._waiting and self._context.store() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            self.poll()

    def _take(self, number: int) -> dict[int, Any] | None:
        keys = [self._key(number, rank) for rank in self._ranks]
        with suppress(RuntimeError):
            if (store := self._context.store()) is not None and store.check(keys):
                notes = dict(zip(self._ranks, map(json.loads, store.multi_get(keys)), strict=True))
                for key in keys:
                    store.delete_key(key)
                return notes
        return None

    def _key(self, number: int, rank: int) -> str:
        return f"{self._topic}/{number}/{rank}"
