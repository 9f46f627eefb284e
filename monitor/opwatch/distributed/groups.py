"""Process groups of the monitor's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opwatch import _torch

_prefixes = Counter[str]()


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


def new_prefix(name: str) -> str:
    """For keys in the store. It is the same on all ranks, and new for each of their monitors."""
    _prefixes[name] += 1
    return f"opwatch/{name}/{_prefixes[name]}"


def collective_device(group: Any, weights: Iterable[Tensor]) -> torch.device:
    """Where the collectives of `group` should run for a model with these weights.

    A group's backend may have no name, and the current GPU need not be the model's.
    """
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    gpu = next((each.device for each in weights if each.is_cuda), None)
    if "cpu" in backends and (gpu is None or backends.get("cuda") != "nccl"):
        return torch.device("cpu")
    return gpu or torch.device("cuda", torch.cuda.current_device())
