"""Agreement between the ranks that train one model."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opwatch import _torch
from opwatch.discovery.models import Models


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def new_group(like: Any, timeout: timedelta | None = None, backend: str | None = None) -> Any:
    """A group of our own over the ranks of `like`, so that our collectives never meet theirs.

    It has the timeout and the backends of `like`, unless others are given.
    """
    like = like or dist.group.WORLD
    return _torch.unnumbered_group(
        dist.get_process_group_ranks(like),
        backend or dist.get_backend_config(like),
        timeout or _torch.timeout_of(like),
    )


def collective_device(group: Any, weights: Iterable[Tensor]) -> torch.device:
    """Where the collectives of `group` should run for a model with these weights.

    A group's backend may have no name, and the current GPU need not be the model's.
    """
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    gpu = next((each.device for each in weights if each.is_cuda), None)
    if "cpu" in backends and (gpu is None or backends.get("cuda") != "nccl"):
        return torch.device("cpu")
    return gpu or torch.device("cuda", torch.cuda.current_device())


class Channel:
    """The two collectives that agreement needs."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device

    def any(self, flag: Tensor | bool) -> Tensor | bool:
        if isinstance(flag, Tensor) and flag.device.type == self._device.type:
            shared = flag.to(self._device)
        else:
            shared = torch.full((), float(flag), dtype=torch.float32, device=self._device)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        return shared if shared.is_cuda else bool(shared)

    def share(self, text: str) -> list[str]:
        data = torch.tensor(list(text.encode()), dtype=torch.uint8, device=self._device)
        sizes = [int(size) for size in self._gather(data.new_tensor([len(data)], dtype=torch.long))]
        parts = self._gather(torch.nn.functional.pad(data, (0, max(sizes) + 1 - len(data))))
        return [bytes(p[:size].tolist()).decode() for p, size in zip(parts, sizes, strict=True)]

    def _gather(self, mine: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(parts, mine, self._group)
        return parts


class Ranks:
    """Ranks agree only where their updates are tied: under DDP, FSDP2 or a `data_group`."""

    def __init__(self, models: Models, data_group: Any) -> None:
        self._models, self._data_group = models, data_group
        self._channel: Channel | None = None
        self._world: Any = None
        self._sharded: tuple[int, bool] | None = None

    def any(self, flag: Tensor | bool) -> Tensor | bool:
        channel = self._open()
        return flag if channel is None else channel.any(flag)

    def share(self, text: str) -> list[str]:
        channel = self._open()
        return [text] if channel is None else channel.share(text)

    def _open(self) -> Channel | None:
        if not is_distributed():
            return None
        ddp: Any = self._models.ddp and self._models.ddp()
        if ddp is not None and _torch.is_joined(ddp):
            return None  # a rank that has joined takes no steps, and would never answer
        if self._channel is None or self._world is not dist.group.WORLD:
            if ddp is None and self._data_group is None and not self._is_sharded():
                return None
            like = None if ddp is None or self._is_sharded() else ddp.process_group
            group = new_group(like)
            device = collective_device(group, self._models.parameters().values())
            self._channel, self._world = Channel(group, device), dist.group.WORLD
        return self._channel

    def _is_sharded(self) -> bool:
        if self._sharded is None or self._sharded[0] != self._models.generation:
            sharded = any(map(_torch.is_distributed, self._models.parameters().values()))
            self._sharded = self._models.generation, sharded
        return self._sharded[1]
