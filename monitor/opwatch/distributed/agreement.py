"""Agreement between the ranks that train one model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opwatch import _torch
from opwatch.discovery.models import Models
from opwatch.distributed.attendance import Attendance, in_words
from opwatch.distributed.groups import collective_device, is_distributed, new_group

Flags = Sequence[Tensor | bool]


class Channel:
    """The collectives that agreement needs."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device
        with _torch.outside_inference():
            self._constants = torch.arange(2, dtype=torch.float32, device=device).unbind()

    def any(self, flags: Flags) -> Flags:
        shared = torch.stack([self._on_device(flag) for flag in flags])
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        return shared.unbind()

    def share(self, text: str) -> list[str]:
        data = torch.tensor(list(text.encode()), dtype=torch.uint8, device=self._device)
        sizes = [int(size) for size in self._gather(data.new_tensor([len(data)], dtype=torch.long))]
        parts = self._gather(torch.nn.functional.pad(data, (0, max(sizes) + 1 - len(data))))
        return [bytes(p[:size].tolist()).decode() for p, size in zip(parts, sizes, strict=True)]

    def from_first(self, text: str) -> str:
        first = dist.get_process_group_ranks(self._group)[0]
        data = torch.tensor(list(text.encode()), dtype=torch.uint8, device=self._device)
        size = data.new_tensor([len(data)], dtype=torch.long)
        dist.broadcast(size, first, self._group)
        data = data if dist.get_rank() == first else data.new_empty(int(size))
        dist.broadcast(data, first, self._group)
        return bytes(data.tolist()).decode()

    def _on_device(self, flag: Tensor | bool) -> Tensor:
        if isinstance(flag, Tensor) and flag.is_cuda:
            return flag.to(self._device, torch.float32).reshape(())
        return self._constants[bool(flag)]

    def _gather(self, mine: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(parts, mine, self._group)
        return parts


class Agreement:
    """Ranks agree only where their updates are tied: by a wrapper, an engine or a `data_group`."""

    def __init__(
        self, models: Models, data_group: Any, attendance: Attendance, warn: Callable[..., None]
    ) -> None:
        #: Says which ranks have no monitor, once that is known. The others then decide alone.
        self.obstacle: str | None = None
        self._models, self._data_group = models, data_group
        self._attendance, self._warn = attendance, warn
        self._channel: Channel | None = None
        self._world: Any = None
        self._is_own = False
        self._replicated: tuple[Any, set[int]] = None, set()
        self._sharded: tuple[int, bool] | None = None

    def concern(self, weights: Callable[[], Sequence[Tensor]]) -> None:
        """Until the next call, agreement is about an update of these.

        One rank may train a model of its own, such as a probe, beside the one that all share.
        """
        self._is_own = False
        if self._data_group is None and self.is_tied:
            if self._replicated[0] != (key := (self._models.generation, len(self._models.ddps))):
                ids = {id(p) for ddp in self._models.ddps for p in ddp.parameters()}
                self._replicated = key, ids
            own, shared, holds = weights(), self._replicated[1], self._models.shards.holds
            if not any(id(p) in shared or holds(p) or _torch.is_distributed(p) for p in own):
                # Weights of no module, such as master copies, may follow the shared ones.
                watched = set(map(id, self._models.parameters().values()))
                self._is_own = any(id(p) in watched for p in own)

    @property
    def is_tied(self) -> bool:
        if self._is_own or self.obstacle or not is_distributed():
            return False
        if (
            ddps := self._models.ddps
        ):  # a rank that has joined takes no steps, and would never answer
            return not any(map(_torch.is_joined, ddps))
        return self._is_open() or self._data_group is not None or self._is_sharded()

    @property
    def ranks(self) -> list[int]:
        """Those that agree, if any are tied."""
        return dist.get_process_group_ranks(self._like() or dist.group.WORLD)

    def is_answered(self) -> bool:
        """`is_tied`, for a rank that is about to wait for the others."""
        if self.is_tied and not self._is_open() and (absent := self._attendance.meet(self.ranks)):
            self.obstacle = in_words(absent)
            self._warn(
                "ranks_unwatched",
                f"{self.obstacle}, so this rank goes on alone and can skip no step. Enter the "
                "monitor on every rank, or start each with `opwatch run`",
            )
        return self.is_tied

    def any(self, flags: Flags) -> Flags:
        """Whether each flag is raised on any rank."""
        return self._open().any(flags) if self.is_answered() else flags

    def share(self, text: str) -> list[str]:
        return self._open().share(text) if self.is_answered() else [text]

    def from_first(self, text: str) -> str:
        """The text of the first of the ranks."""
        return self._open().from_first(text) if self.is_answered() else text

    def new_group(self, timeout: timedelta | None, backend: str | None) -> Any:
        """For a plugin, over the data-parallel ranks. A peer may be slow, so this keeps waiting."""
        ranks = dist.get_process_group_ranks(self._data_group or dist.group.WORLD)
        if timeout is None and (absent := self._attendance.absent(ranks)):
            self._warn("ranks_unwatched", f"{in_words(absent)} so far, and a plugin waits for it")
        return new_group(self._data_group, timeout, backend)

    def _is_open(self) -> bool:
        return self._channel is not None and self._world is dist.group.WORLD

    def _open(self) -> Channel:
        if self._channel is None or not self._is_open():
            group = new_group(self._like())
            device = collective_device(group, self._models.parameters().values())
            self._channel, self._world = Channel(group, device), dist.group.WORLD
        return self._channel

    def _like(self) -> Any:
        ddp: Any = next(iter(self._models.ddps), None)
        return None if ddp is None or self._is_sharded() else ddp.process_group

    def _is_sharded(self) -> bool:
        if self._models.engines:
            return True
        if self._sharded is None or self._sharded[0] != self._models.generation:
            sharded = any(map(_torch.is_distributed, self._models.parameters().values()))
            self._sharded = self._models.generation, sharded
        return self._sharded[1]
