"""What plugins are shown in the place of an optimizer that steps an engine's flat buffers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from opwatch.engines.shards import Shards


class ShardedOptimizer(Optimizer):
    """Has the real one's settings and state as they are now, by shard. It is only to be read.

    `groups_of` gives the script's parameters in each of the real one's groups.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        shards: Shards,
        groups_of: Callable[[Optimizer], list[list[Tensor]]],
    ) -> None:
        self._real: weakref.ref[Any] = weakref.ref(optimizer)
        self._shards, self._groups_of = shards, groups_of
        self.defaults = optimizer.defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        if (real := self._real()) is None:
            return []
        self._shards.update()
        pairs = zip(real.param_groups, self._groups_of(real), strict=True)
        return [group | {"params": self._shards.shown(own)} for group, own in pairs]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        found: dict[Tensor, Any] = {}
        for holder, entries in getattr(self._real(), "state", {}).items():
            if (parts := self._shards.held_in(holder)) is None:
                found[holder] = entries
            for shard, offset in parts or ():
                found[shard] = {k: _part(v, holder, offset, shard) for k, v in entries.items()}
        return found

    def register_state_dict_pre_hook(self, hook: Any, prepend: bool = False) -> Any:
        return self._real().register_state_dict_pre_hook(hook, prepend)  # type: ignore[union-attr]


def _part(value: Any, holder: Tensor, offset: int, shard: Tensor) -> Any:
    """A step count, say, is about all of the holder."""
    if not isinstance(value, Tensor) or value.shape != holder.shape or value.dim() != 1:
        return value
    return value[offset : offset + shard.numel()].view(shard.shape)
