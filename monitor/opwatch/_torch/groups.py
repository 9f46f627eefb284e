"""Process groups and their store."""

from __future__ import annotations

import hashlib
from collections import Counter
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch

_C: Any = torch._C


_OUR_GROUPS = "opwatch-"
# For each default group, how many groups we have made over each set of ranks.
_groups_made: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


def process_groups() -> list[torch.distributed.ProcessGroup]:
    """Every process group that this rank is in."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def timeout_of(group: Any) -> timedelta:
    backends = (group._get_backend(device) for device in group._device_types)
    options = [each.options for each in backends if hasattr(each, "options")]
    default: timedelta = torch.distributed.constants.default_pg_timeout
    return max((each._timeout for each in options), default=default)


class _GroupNames(dict[Any, str]):
    """Up to 2.13, PyTorch salts a new group's name with this length, so ours must not add to it."""

    def __len__(self) -> int:
        return sum(not name.startswith(_OUR_GROUPS) for name in self.values())


def unnumbered_group(ranks: list[int], backend: str, timeout: timedelta) -> Any:
    """A group that only its members make, and that does not change the names of later ones.

    `new_group` names a group by counting, so ranks that count one more would never meet again.
    """
    c10d: Any = torch.distributed.distributed_c10d
    world = c10d._get_default_group()
    members = hashlib.sha256(str(ranks).encode()).hexdigest()[:16]
    made = _groups_made.setdefault(world, Counter())
    made[members] += 1
    if len(ranks) < world.size():
        c10d._pg_names = _GroupNames(c10d._pg_names)
    # With a bound device, NCCL would split the default group, which takes all of its ranks.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            ranks,
            c10d.Backend(backend),
            c10d._get_default_store(),
            f"{_OUR_GROUPS}{members}-{made[members]}",
            timeout=timeout,
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(ranks)}
    return group


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def prefixed_store(prefix: str) -> Any:
    return _C._distributed_c10d.PrefixStore(prefix, default_store())
